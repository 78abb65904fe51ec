/* A C program that hosts the gemm_relu plugin with its own allocator and its own GEMM.
 *
 *   embed gemm_relu.so
 *
 * The other services of DlopServices (threads, conv, activate, calls between ops) are replaced in the same
 * way. Those left null stay dlop's. */
#define _POSIX_C_SOURCE 200112L /* NOLINT(bugprone-reserved-identifier): for posix_memalign */

#include <dlop/host.h>
#include <stdio.h>
#include <stdlib.h>

typedef struct {
  int allocations;
  int releases;
  int products;
} Counts;

static DlopStatus allocate(void* user, DLDevice device, void* stream, size_t bytes, void** memory) {
  (void)stream;
  if (device.device_type != kDLCPU) return DLOP_UNSUPPORTED;
  if (posix_memalign(memory, 64, bytes) != 0) return DLOP_OUT_OF_MEMORY;
  ((Counts*)user)->allocations++;
  return DLOP_OK;
}

static DlopStatus release(void* user, DLDevice device, void* stream, void* memory) {
  (void)device, (void)stream;
  ((Counts*)user)->releases++;
  free(memory);
  return DLOP_OK;
}

static float* at(const DLTensor* t, int64_t batch, int64_t row, int64_t column) {
  return (float*)t->data + batch * t->strides[0] + row * t->strides[1] + column * t->strides[2];
}

/* Serves f32 with ReLU or no activation, and passes the rest on to dlop. */
static DlopStatus gemm(void* user, DlopOpResource* resource, const DlopGemm* g) {
  const int is_f32 = g->a->dtype.code == kDLFloat && g->a->dtype.bits == 32;
  if (resource->device.device_type != kDLCPU || !is_f32 || g->activation > DLOP_ACTIVATION_RELU) {
    return DLOP_UNSUPPORTED;
  }
  ((Counts*)user)->products++;
  for (int64_t batch = 0; batch < g->c->shape[0]; ++batch) {
    for (int64_t m = 0; m < g->c->shape[1]; ++m) {
      for (int64_t n = 0; n < g->c->shape[2]; ++n) {
        double sum = 0;
        for (int64_t k = 0; k < g->a->shape[2]; ++k) sum += *at(g->a, batch, m, k) * *at(g->b, batch, k, n);
        sum *= g->alpha;
        if (g->beta != 0) sum += g->beta * *at(g->c, batch, m, n);
        if (g->bias) sum += ((const float*)g->bias->data)[n * g->bias->strides[0]];
        *at(g->c, batch, m, n) = g->activation == DLOP_ACTIVATION_RELU && sum < 0 ? 0 : (float)sum;
      }
    }
  }
  return DLOP_OK;
}

static void check(DlopError* error) {
  if (!error) return;
  fprintf(stderr, "embed: %s\n", dlop_error_message(error));
  dlop_error_free(error);
  exit(1);
}

static DlopTensor matrix(float* data, int64_t* shape) {
  const DlopTensor tensor = {
      .struct_size = sizeof tensor,
      .dl = {.data = data, .device = {kDLCPU, 0}, .ndim = 2, .dtype = {kDLFloat, 32, 1}, .shape = shape}};
  return tensor;
}

int main(int argc, char** argv) {
  if (argc != 2) {
    fprintf(stderr, "usage: embed gemm_relu.so\n");
    return 2;
  }
  Counts counts = {0};
  const DlopServices services = {.struct_size = sizeof services,
                                 .user = &counts,
                                 .allocate = allocate,
                                 .release = release,
                                 .gemm = gemm};
  DlopContext* context;
  const DlopLibrary* library;
  const DlopOp* op;
  DlopBoundCall* call;
  check(dlop_context_create(&services, &context));
  check(dlop_load(argv[1], 0, &library));
  check(dlop_find_op(library, "gemm_relu", &op));
  check(dlop_bind(context, op, NULL, 0, &call));

  float a[] = {1, 2, 3, 4}, b[] = {1, -1, 2, 0.5F}, y[4];
  int64_t shape[] = {2, 2};
  const DlopTensor ta = matrix(a, shape), tb = matrix(b, shape), ty = matrix(y, shape);
  const DlopTensor *inputs[] = {&ta, &tb}, *outputs[] = {&ty};
  const DlopArguments forward = {
      .struct_size = sizeof forward, .inputs = inputs, .outputs = outputs, .num_inputs = 2, .num_outputs = 1};
  check(dlop_run(call, &forward));
  printf("y = [[%g, %g], [%g, %g]]\n", y[0], y[1], y[2], y[3]);

  /* The gradient of sum(y) for b alone: bit 0 turns down a's. The backward takes workspace. */
  float ones[] = {1, 1, 1, 1}, grad_b[4];
  const DlopTensor tones = matrix(ones, shape), tgrad = matrix(grad_b, shape);
  const DlopTensor *output_grads[] = {&tones}, *input_grads[] = {NULL, &tgrad};
  const DlopArguments gradients = {.struct_size = sizeof gradients,
                                   .inputs = output_grads,
                                   .outputs = input_grads,
                                   .num_inputs = 1,
                                   .num_outputs = 2,
                                   .unwanted = 1};
  check(dlop_run_backward(call, &forward, &gradients));
  printf("grad_b = [[%g, %g], [%g, %g]]\n", grad_b[0], grad_b[1], grad_b[2], grad_b[3]);

  dlop_bound_call_free(call);
  dlop_context_free(context);
  printf("own GEMM: %d calls; own allocator: %d taken, %d released\n", counts.products, counts.allocations,
         counts.releases);
  return 0;
}

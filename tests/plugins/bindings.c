/* Ops that show what the Python bindings pass to a kernel. */
#include <lib_api.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define IN(type, i) ((type*)call->inputs[i]->dl.data)
#define OUT(type, i) ((type*)call->outputs[i]->dl.data)

static int64_t count(const DlopTensor* tensor) {
  int64_t n = 1;
  for (int i = 0; i < tensor->dl.ndim; ++i) n *= tensor->dl.shape[i];
  return n;
}

static DlopStatus copy(const DlopCall* call) {
  return call->resource->copy(call->resource, &call->inputs[0]->dl, &call->outputs[0]->dl);
}

static DlopStatus address(const DlopCall* call) {
  const DlopTensor* x = call->inputs[0];
  *OUT(uint64_t, 0) = (uintptr_t)(x->format == DLOP_FORMAT_DENSE ? x->dl.data : x->values->data);
  return DLOP_OK;
}

static DlopStatus increment(const DlopCall* call) {
  for (int64_t i = 0, n = count(call->inputs[0]); i < n; ++i) ++IN(uint8_t, 0)[i];
  return DLOP_OK;
}

static DlopStatus split(const DlopCall* call) {
  *OUT(float, 0) = *IN(float, 0) + 1;
  *OUT(float, 1) = 7;
  *OUT(float, 2) = *IN(float, 0) - 1;
  return DLOP_OK;
}

static DlopStatus split_backward(const DlopCall* call) {
  *OUT(float, 0) = *IN(float, 2) * *IN(float, 0) + *IN(float, 1);
  return DLOP_OK;
}

static DlopStatus reverse(const DlopCall* call) {
  for (int i = 0; i < call->num_inputs; ++i) *OUT(float, i) = *IN(float, call->num_inputs - 1 - i);
  return DLOP_OK;
}

/* Each attribute as a number: a string's length, a dtype's bits, and the sum over a list. */
static DlopStatus attributes(const DlopCall* call) {
  const DlopAttr* attrs = call->attrs;
  double* y = memset(OUT(double, 0), 0, 9 * sizeof(double));
  y[0] = (double)attrs[0].as.i;
  y[1] = attrs[1].as.f;
  y[2] = (double)attrs[2].as.i;
  y[3] = (double)strlen(attrs[3].as.string);
  y[4] = attrs[4].as.dtype.bits;
  for (int i = 0; i < attrs[5].count; ++i) y[5] += (double)attrs[5].as.ints[i];
  for (int i = 0; i < attrs[6].count; ++i) y[6] += attrs[6].as.floats[i];
  for (int i = 0; i < attrs[7].count; ++i) y[7] += (double)attrs[7].as.ints[i];
  for (int i = 0; i < attrs[8].count; ++i) y[8] += (double)strlen(attrs[8].as.strings[i]);
  return DLOP_OK;
}

/* Sets flags[0], and then waits for another thread to set flags[1]. */
static DlopStatus handshake(const DlopCall* call) {
  __atomic_store_n(IN(uint8_t, 0), 1, __ATOMIC_SEQ_CST);
  for (int64_t waited = 0; waited < call->attrs[0].as.i; ++waited) {
    if (__atomic_load_n(IN(uint8_t, 0) + 1, __ATOMIC_SEQ_CST)) return DLOP_OK;
    usleep(1000);
  }
  return call->attrs[0].as.i ? call->resource->fail(call->resource, DLOP_FAILED, "no answer") : DLOP_OK;
}

static int64_t packings, live_states;

static DlopStatus create_state(void* context, DlopOpResource* resource, void** state) {
  (void)context, (void)resource;
  ++live_states;
  *state = calloc(1, sizeof(uint64_t));
  return *state ? DLOP_OK : DLOP_OUT_OF_MEMORY;
}

static DlopStatus destroy_state(void* context, void* state) {
  (void)context;
  --live_states;
  free(state);
  return DLOP_OK;
}

static DlopStatus pack(const DlopCall* call) {
  const DlopTensor* w = call->inputs[0];
  uint64_t* packed = call->state;
  if (!(w->flags & DLOP_TENSOR_VOUCHED) || *packed != w->identity) ++packings;
  *packed = w->identity;
  return DLOP_OK;
}

static DlopStatus counters(const DlopCall* call) {
  OUT(int64_t, 0)[0] = packings;
  OUT(int64_t, 0)[1] = live_states;
  return DLOP_OK;
}

static const struct {
  const char* signature;
  DlopStatus (*compute)(const DlopCall* call);
  const char* backward;
} ops[] = {
    {"copy(x: T[...]) -> (y: T[...])", copy, NULL},
    {"name(x: T[...]) -> (y: T[...])", copy, NULL},
    {"__name__(x: T[...]) -> (y: T[...])", copy, NULL},
    {"fill(x: T[], n: int) -> (y: T[n])", copy, NULL},
    {"pairs(x: T[N]) -> (y: T[(N + 1) / 2])", copy, NULL},
    {"address(x: T[*S]) -> (y: u64[])", address, NULL},
    {"address(x: csr T[M, K]) -> (y: u64[])", address, NULL},
    {"increment(x: mut u8[*S]) -> ()", increment, NULL},
    {"split(x: f32[]) -> (up: f32[], weight: saved f32[], down: f32[])", split, "split_backward"},
    {"split_backward(grad_up: f32[], grad_down: f32[], weight: f32[]) -> (grad_x: f32[])", split_backward,
     NULL},
    {"reverse(xs: f32[]+) -> (ys: f32[]+)", reverse, "reverse_backward"},
    {"reverse_backward(grad_ys: f32[]+) -> (grad_xs: f32[]+)", reverse, NULL},
    {"reshape(x: T[*S], shape: int[]) -> (y: T[*shape] views x) where prod(S) == prod(shape)", NULL,
     "reshape_backward"},
    {"reshape_backward(grad_y: T[*R], x: T[*S]) -> (grad_x: T[*S] views grad_y)", NULL, NULL},
    {"attributes(i: int, f: float = 0.5, b: bool = false, s: str = \"abc\", d: dtype = f32, ints: int[] = "
     "[1, 2],"
     " floats: float[] = [], bools: bool[] = [], strs: str[] = []) -> (y: f64[9])",
     attributes, NULL},
    {"handshake(flags: mut u8[2], milliseconds: int) -> ()", handshake, NULL},
    {"pack(w: f32[N]) -> ()", pack, NULL},
    {"counters() -> (y: i64[2])", counters, NULL},
};

DlopStatus dlop_plugin_entry(DlopRegistrar* registrar) {
  const DlopLibraryDef library = {.struct_size = sizeof library, .abi_needed = 1, .name = "bindings"};
  DlopStatus status = registrar->define_library(registrar, &library);
  for (size_t i = 0; i < sizeof ops / sizeof *ops && status == DLOP_OK; ++i) {
    const DlopKernel kernel = {.struct_size = sizeof kernel,
                               .device_type = kDLCPU,
                               .compute = ops[i].compute,
                               .create_state = ops[i].compute == pack ? create_state : NULL,
                               .destroy_state = ops[i].compute == pack ? destroy_state : NULL};
    const DlopOpDef op = {.struct_size = sizeof op,
                          .signature = ops[i].signature,
                          .kernels = ops[i].compute ? &kernel : NULL,
                          .num_kernels = ops[i].compute ? 1 : 0,
                          .backward = ops[i].backward};
    status = registrar->define_op(registrar, &op);
  }
  return status;
}

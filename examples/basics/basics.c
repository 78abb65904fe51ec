/* A plugin in plain C, on lib_api.h alone. The host checks every call against the signature and hands over
 * dense tensors, so a kernel has only its arithmetic to do. */
#include <lib_api.h>

static int64_t count(const DlopTensor* tensor) {
  int64_t elements = 1;
  for (int dim = 0; dim < tensor->dl.ndim; ++dim) elements *= tensor->dl.shape[dim];
  return elements;
}

/* C has no templates, so a macro writes an elementwise loop for each dtype. IN(k) is input k's element. */
#define IN(k) (((const Element*)call->inputs[k]->dl.data)[i])
#define LOOP(T, FORMULA)                                              \
  if (y->dl.dtype.bits == 8 * sizeof(T)) {                            \
    typedef T Element;                                                \
    Element* out = y->dl.data;                                        \
    for (int64_t i = 0, n = count(y); i < n; ++i) out[i] = (FORMULA); \
  }
#define KERNEL(name, FORMULA)                    \
  static DlopStatus name(const DlopCall* call) { \
    const DlopTensor* y = call->outputs[0];      \
    LOOP(float, FORMULA)                         \
    LOOP(double, FORMULA)                        \
    return DLOP_OK;                              \
  }

KERNEL(square, IN(0) * IN(0))
KERNEL(square_backward, 2 * IN(0) * IN(1))
KERNEL(add, IN(0) + IN(1))

static int is_set(const DLTensor* x, int64_t i) {
  return x->dtype.bits == 32 ? ((const float*)x->data)[i] != 0 : ((const double*)x->data)[i] != 0;
}

/* Only the kernel knows the output's size, so it counts first and then asks for the memory. */
static DlopStatus nonzero(const DlopCall* call) {
  const DLTensor* x = &call->inputs[0]->dl;
  int64_t found = 0;
  for (int64_t i = 0; i < x->shape[0]; ++i) found += is_set(x, i);

  const DlopStatus status = call->resource->allocate_output(call->resource, 0, found, 64);
  if (status != DLOP_OK) return status;
  int64_t* index = call->outputs[0]->dl.data;
  for (int64_t i = 0, next = 0; i < x->shape[0] && next < found; ++i) {
    index[next] = i;
    next += is_set(x, i);
  }
  return DLOP_OK;
}

static const struct {
  const char* signature;
  const char* doc;
  DlopStatus (*compute)(const DlopCall* call);
  const char* backward;
} ops[] = {
    {"square(x: T[...]) -> (y: T[...] reuses x) where T: f32 | f64", "x * x.", square, "square_backward"},
    {"square_backward(grad_y: T[...], x: T[...]) -> (grad_x: T[...] reuses grad_y) where T: f32 | f64",
     "The gradient of square.", square_backward, NULL},
    {"add(a: T[...], b: T[...]) -> (y: T[...] reuses a) where T: f32 | f64", "a + b, with broadcasting.", add,
     NULL},
    {"nonzero(x: T[N]) -> (index: i64[n <= N]) where T: f32 | f64",
     "The positions of the elements that are not zero, in order.", nonzero, NULL},
};

DlopStatus dlop_plugin_entry(DlopRegistrar* registrar) {
  const DlopLibraryDef library = {.struct_size = sizeof library, .abi_needed = 1, .name = "basics"};
  DlopStatus status = registrar->define_library(registrar, &library);
  for (size_t i = 0; i < sizeof ops / sizeof *ops && status == DLOP_OK; ++i) {
    const DlopKernel kernel = {
        .struct_size = sizeof kernel, .device_type = kDLCPU, .compute = ops[i].compute};
    const DlopOpDef op = {.struct_size = sizeof op,
                          .signature = ops[i].signature,
                          .doc = ops[i].doc,
                          .kernels = &kernel,
                          .num_kernels = 1,
                          .backward = ops[i].backward};
    status = registrar->define_op(registrar, &op);
  }
  return status;
}

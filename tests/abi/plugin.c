/* One plugin that is both C99 and C++, and crosses the ABI in every way that it can. NAME names its library.
 * With SHORTER, its structs end as early as they can, and what lies past their ends is poison. */
#include <dlop/plugin/elementwise.h>
#include <dlop/plugin/philox.h>
#include <string.h>

#ifdef __cplusplus
#include <stdexcept>
#include <string>
#endif

#ifndef NAME
#define NAME "plugin"
#endif

#define CLEAR(object) (memset(&(object), 0, sizeof(object)), (object).struct_size = sizeof(object))
#ifdef SHORTER
#define MAY_END(object, Type, field)             \
  ((object).struct_size = offsetof(Type, field), \
   memset(&(object).field, 0x5a, sizeof(Type) - offsetof(Type, field)))
#else
#define MAY_END(object, Type, field) (void)0
#endif

/* y = scale * a @ b + 1, through the host's GEMM, workspace and threads. */
static DlopStatus add_one(void* data, int64_t begin, int64_t end) {
  for (; begin < end; ++begin) ((float*)data)[begin] += 1;
  return DLOP_OK;
}

static DlopStatus affine(const DlopCall* call) {
  DlopOpResource* res = call->resource;
  DLTensor product = call->outputs[0]->dl;
  const int64_t count = product.shape[0] * product.shape[1];
  DlopStatus status = res->workspace(res, count * sizeof(float), &product.data);
  DlopGemm gemm;
  CLEAR(gemm);
  gemm.a = &call->inputs[0]->dl;
  gemm.b = &call->inputs[1]->dl;
  gemm.c = &product;
  gemm.alpha = call->attrs[0].as.f;
  MAY_END(gemm, DlopGemm, beta);
  if (status == DLOP_OK) status = res->gemm(res, &gemm);
  if (status == DLOP_OK) status = res->parallel_for(res, count, 1, add_one, product.data);
  return status == DLOP_OK ? res->copy(res, &product, &call->outputs[0]->dl) : status;
}

/* y = -x, as an elementwise function. */
#define NEGATE(name, T)                                                                               \
  static DlopStatus name(void* context, const void* const* in, void* const* out, const double* attrs, \
                         int64_t count) {                                                             \
    (void)context, (void)attrs;                                                                       \
    while (count-- > 0) ((T*)out[0])[count] = -((const T*)in[0])[count];                              \
    return DLOP_OK;                                                                                   \
  }
NEGATE(negate_f32, float)
NEGATE(negate_f64, double)

static const DlopNode nodes[] = {{DLOP_OPCODE_INPUT, DLOP_NODE_REAL, {-1, -1, -1}, 0, 0},
                                 {DLOP_OPCODE_NEGATE, DLOP_NODE_REAL, {0, -1, -1}, 0, 0}};
static const int32_t result = 1;
static const DlopElementwise function = {sizeof function, negate_f32, negate_f64, NULL, nodes,
                                         &result,         2,          1,          1,    0};
static const DlopExtension extension = {DLOP_ELEMENTWISE, DLOP_ELEMENTWISE_VERSION, &function};

static DlopStatus negate(const DlopCall* call) {
  const void* service = call->resource->extension(call->resource, DLOP_ELEMENTWISE, DLOP_ELEMENTWISE_VERSION);
  return ((const DlopElementwiseService*)service)->run(call, &function);
}

static DlopStatus negate_backward(const DlopCall* call) {
  DlopArguments arguments;
  CLEAR(arguments);
  arguments.inputs = call->inputs;
  arguments.outputs = call->outputs;
  arguments.num_inputs = arguments.num_outputs = 1;
  return call->resource->call(call->resource, "negate", &arguments, NULL, 0);
}

/* One more random number than x has rows, each multiplied by the state. */
static DlopStatus one_more(void* context, DlopInference* inference) {
  DlopDim size = 0;
  const DlopStatus status =
      inference->combine(inference, DLOP_DIM_ADD, inference->inputs[0].dims[0], 1, &size);
  const DlopShape shape = {&size, 1, inference->inputs[0].dtype};
  (void)context;
  return status == DLOP_OK ? inference->set_output(inference, 0, &shape) : status;
}

static float amplitude = 2;

static DlopStatus create_state(void* context, DlopOpResource* res, void** state) {
  *state = context;
  return res->device.device_type == kDLCPU ? DLOP_OK : DLOP_FAILED;
}

static DlopStatus destroy_state(void* context, void* state) {
  return context == state ? DLOP_OK : DLOP_FAILED;
}

static DlopStatus noise(const DlopCall* call) {
  const DLTensor* y = &call->outputs[0]->dl;
  for (int64_t i = 0; i < y->shape[0]; ++i) {
    ((float*)y->data)[i] = *(float*)call->state * dlop_random_uniform(*call->resource->random, i, 0);
  }
  return DLOP_OK;
}

/* Fails, to say how it was built. In C++, that passes through the runtime's strings and exceptions. */
static DlopStatus built_by(const DlopCall* call) {
#ifdef __clang__
#define COMPILER "clang "
#else
#define COMPILER "gcc "
#endif
#ifdef __cplusplus
  try {
    throw std::runtime_error(COMPILER + std::to_string(__cplusplus) + " " +
                             std::to_string(sizeof(std::string)));
  }
  catch(const std::exception& error) {
    return call->resource->fail(call->resource, DLOP_UNSUPPORTED, error.what());
  }
#else
  return call->resource->fail(call->resource, DLOP_UNSUPPORTED,
                              __STDC_VERSION__ == 199901 ? COMPILER "C99" : "");
#endif
}

static DlopStatus define(DlopRegistrar* registrar, const char* signature,
                         DlopStatus (*compute)(const DlopCall*)) {
  DlopKernel kernel;
  DlopOpDef op;
  CLEAR(kernel);
  CLEAR(op);
  kernel.device_type = kDLCPU;
  kernel.compute = compute;
  op.signature = signature;
  op.kernels = &kernel;
  op.num_kernels = 1;
  if (compute == noise) {
    kernel.context = &amplitude;
    kernel.create_state = create_state;
    kernel.destroy_state = destroy_state;
    op.infer = one_more;
    op.draws = 1;
    MAY_END(op, DlopOpDef, num_extensions);
  } else if (compute == negate) {
    op.backward = "negate_backward";
    op.num_extensions = 1;
    op.extensions = &extension;
  } else {
    MAY_END(kernel, DlopKernel, context);
    MAY_END(op, DlopOpDef, flags);
  }
  return registrar->define_op(registrar, &op);
}

DlopStatus dlop_plugin_entry(DlopRegistrar* registrar) {
  DlopLibraryDef library;
  CLEAR(library);
  library.abi_needed = 1;
  library.name = NAME;
  const DlopStatus status = registrar->define_library(registrar, &library);
  if (status != DLOP_OK) return status;
  define(registrar, "affine(a: f32[M, K], b: f32[K, N], scale: float = 1) -> (y: f32[M, N])", affine);
  define(registrar, "negate(x: T[...]) -> (y: T[...]) where T: f32 | f64", negate);
  define(registrar, "negate_backward(grad_y: T[...]) -> (grad_x: T[...])", negate_backward);
  define(registrar, "noise(x: f32[M, N]) -> (y: f32[?])", noise);
  return define(registrar, "built_by() -> ()", built_by);
}

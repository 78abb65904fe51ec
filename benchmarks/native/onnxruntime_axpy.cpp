// `axpy` written directly for ONNX Runtime's C API, with all that makes such an op fast: shape inference,
// a hint to run in place, and no copy of the shape.
#include <onnxruntime_c_api.h>

namespace {

const OrtApi* api = nullptr;

OrtStatus* compute(void* kernel, OrtKernelContext* context) {
  const OrtValue *x = nullptr, *y = nullptr;
  OrtValue* z = nullptr;
  ONNXTensorElementDataType type{};
  const int64_t* shape = nullptr;
  size_t rank = 0;
  void *xs = nullptr, *ys = nullptr, *zs = nullptr;
  OrtStatus* status = api->KernelContext_GetInput(context, 0, &x);
  if (!status) status = api->KernelContext_GetInput(context, 1, &y);
  if (!status) status = api->GetTensorElementTypeAndShapeDataReference(y, &type, &shape, &rank);
  if (!status) status = api->KernelContext_GetOutput(context, 0, shape, rank, &z);
  if (!status) status = api->GetTensorMutableData(const_cast<OrtValue*>(x), &xs);
  if (!status) status = api->GetTensorMutableData(const_cast<OrtValue*>(y), &ys);
  if (!status) status = api->GetTensorMutableData(z, &zs);
  if (status) return status;
  int64_t count = 1;
  for (size_t dim = 0; dim < rank; ++dim) count *= shape[dim];
  const float alpha = *static_cast<float*>(kernel);
  for (int64_t i = 0; i < count; ++i) {
    static_cast<float*>(zs)[i] = alpha * static_cast<float*>(xs)[i] + static_cast<float*>(ys)[i];
  }
  return nullptr;
}

OrtCustomOp describe() {
  using Op = const OrtCustomOp*;
  OrtCustomOp op{.version = 24};
  op.GetName = [](Op) { return "axpy"; };
  op.GetExecutionProviderType = [](Op) { return "CPUExecutionProvider"; };
  op.GetInputTypeCount = [](Op) -> size_t { return 2; };
  op.GetOutputTypeCount = [](Op) -> size_t { return 1; };
  op.GetInputType = op.GetOutputType = [](Op, size_t) { return ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT; };
  op.GetInputCharacteristic = op.GetOutputCharacteristic = [](Op, size_t) { return INPUT_OUTPUT_REQUIRED; };
  op.GetInputMemoryType = [](Op, size_t) { return OrtMemTypeDefault; };
  op.CreateKernelV2 = [](Op, const OrtApi*, const OrtKernelInfo* info, void** kernel) {
    auto* alpha = new float;
    *kernel = alpha;
    return api->KernelInfoGetAttribute_float(info, "alpha", alpha);
  };
  op.KernelComputeV2 = compute;
  op.KernelDestroy = [](void* kernel) { delete static_cast<float*>(kernel); };
  op.InferOutputShapeFn = [](Op, OrtShapeInferContext* node) {
    OrtTensorTypeAndShapeInfo* info = nullptr;
    OrtStatus* status = api->ShapeInferContext_GetInputTypeShape(node, 1, &info);
    return status ? status : api->ShapeInferContext_SetOutputTypeShape(node, 0, info);
  };
  op.GetMayInplace = [](int** inputs, int** outputs) -> size_t {
    static int y = 1, z = 0;
    *inputs = &y;
    *outputs = &z;
    return 1;
  };
  op.ReleaseMayInplace = [](int*, int*) {};
  return op;
}

}  // namespace

extern "C" [[gnu::visibility("default")]] OrtStatus* RegisterCustomOps(OrtSessionOptions* options,
                                                                       const OrtApiBase* base) {
  api = base->GetApi(24);
  static const OrtCustomOp op = describe();
  OrtCustomOpDomain* domain = nullptr;
  OrtStatus* status = api->CreateCustomOpDomain("direct", &domain);
  if (!status) status = api->CustomOpDomain_Add(domain, &op);
  return status ? status : api->AddCustomOpDomain(options, domain);
}

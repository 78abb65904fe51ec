#include "onnxruntime/copier.h"

#include <cstring>

namespace dlop::bridge::ort {
namespace {

constexpr ONNXTensorElementDataType kBytes = ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8;

}  // namespace

Copier::Copier(const OrtApi& api, const OrtKernelInfo& node, const OrtMemoryInfo& memory,
               DLDeviceType platform)
    : api_(api), memory_(memory), identity_(nullptr, api.ReleaseOp) {
  if (platform == kDLCPU) return;
  const char* constraint = "T";
  OrtOp* made = nullptr;
  check(api, api.CreateOp(&node, "Identity", "", 13, &constraint, &kBytes, 1, nullptr, 0, 1, 1, &made));
  identity_.reset(made);
}

void Copier::copy(OrtKernelContext& run, void* from, void* to, size_t bytes) const {
  if (from == to || bytes == 0) return;
  if (!identity_) {
    std::memcpy(to, from, bytes);
    return;
  }
  const auto wrapped = [&](void* data) {
    const auto size = static_cast<int64_t>(bytes);
    OrtValue* value = nullptr;
    check(api_, api_.CreateTensorWithDataAsOrtValue(&memory_, data, bytes, &size, 1, kBytes, &value));
    return Owned<OrtValue>(value, api_.ReleaseValue);
  };
  const Owned<OrtValue> source = wrapped(from), target = wrapped(to);
  const OrtValue* const input = source.get();
  OrtValue* const output = target.get();
  check(api_, api_.InvokeOp(&run, identity_.get(), &input, 1, &output, 1));
}

}  // namespace dlop::bridge::ort

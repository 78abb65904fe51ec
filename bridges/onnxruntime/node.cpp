#include "onnxruntime/node.h"

#include <random>

#include "onnxruntime/runner.h"

namespace dlop::bridge::ort {
namespace {

void check_expressible(const DlopOp& op) {
  for (const auto params : {rules::inputs_of(op), rules::outputs_of(op)}) {
    for (const DlopParam* param : params) {
      if (param->format != DLOP_FORMAT_DENSE) {
        refuse(op, "ONNX Runtime cannot run it, since '{}' is sparse and a custom node's tensors are dense",
               param->name);
      }
      if (rules::has(*param, DLOP_PARAM_MUT)) {
        refuse(op, "ONNX Runtime cannot run it, since it writes '{}' and a node's inputs never change",
               param->name);
      }
    }
  }
}

uint64_t random_word() {
  std::random_device entropy;
  return uint64_t{entropy()} << 32 | entropy();
}

// The limit on the threads of gemm and conv, which are not the session's own.
int64_t helper_threads(const OrtApi& api, const OrtKernelInfo& info, const DlopOp& op) {
  OrtKeyValuePairs* entries = nullptr;
  check(api, api.KernelInfo_GetConfigEntries(&info, &entries));
  const Owned<OrtKeyValuePairs> owned(entries, api.ReleaseKeyValuePairs);
  const char* text = api.GetKeyValue(entries, "dlop.threads");
  if (text == nullptr) return 0;
  AttributeList number(op);
  number.add_text({.name = "dlop.threads", .type = DLOP_ATTR_INT}, text);
  return number.all()[0].as.i;
}

}  // namespace

Node::Node(const OrtApi& api, const OrtKernelInfo& info, const DlopOp& op, DLDeviceType platform)
    : api_(api),
      op_(op),
      attributes_(read_attributes(api, info, op)),
      allocator_(nullptr, api.ReleaseAllocator),
      device_{platform, 0},
      threads_(helper_threads(api, info, op)) {
  check_expressible(op);
  OrtAllocator* allocator = nullptr;
  check(api, api.KernelInfoGetAllocator(&info, OrtMemTypeDefault, &allocator));
  allocator_.reset(allocator);
  if (platform != kDLCPU) check(api, api.MemoryInfoGetId(allocator->Info(allocator), &device_.device_id));

  size_t count = 0;
  check(api, api.KernelInfo_GetInputCount(&info, &count));
  inputs_.assign(count, host::tensor({}, DLOP_TENSOR_READ_ONLY));
  for (size_t i = 0; i < count; ++i) {
    int is_constant = 0;
    const OrtValue* value = nullptr;
    if (succeeded(api, api.KernelInfoGetConstantInput_tensor(&info, i, &is_constant, &value)) &&
        is_constant) {
      inputs_[i].flags |= DLOP_TENSOR_VOUCHED;
      inputs_[i].identity = random_word();
    }
  }
  check(api, api.KernelInfo_GetOutputCount(&info, &count));
  const std::vector<int64_t> absent = read_absent(api, info);
  for (size_t i = 0; i < count; ++i) {
    outputs_.push_back(std::ranges::count(absent, static_cast<int64_t>(i)) > 0 ? Declared::kUnnamed
                                                                               : declared(api, info, i));
  }
  if (op.draws > 0) key_ = read_key(api, info, op).value_or(DlopRandomKey{random_word()});
  first_ = std::make_unique<Runner>(*this);
}

Node::~Node() = default;

Node::Declared Node::declared(const OrtApi& api, const OrtKernelInfo& info, size_t output) {
  size_t size = 0;
  check(api, api.KernelInfo_GetOutputName(&info, output, nullptr, &size));
  if (size <= 1) return Declared::kUnnamed;
  OrtTypeInfo* type = nullptr;
  check(api, api.KernelInfo_GetOutputTypeInfo(&info, output, &type));
  const Owned<OrtTypeInfo> owned(type, api.ReleaseTypeInfo);
  const OrtTensorTypeAndShapeInfo* tensor = nullptr;
  check(api, api.CastTypeInfoToTensorInfo(type, &tensor));
  if (tensor == nullptr || !api.TensorTypeAndShape_HasShape(tensor)) return Declared::kOther;
  check(api, api.GetDimensionsCount(tensor, &size));
  return size == 0 ? Declared::kScalar : Declared::kOther;
}

OrtStatus* Node::compute(OrtKernelContext& run) noexcept {
  if (first_is_busy_.exchange(true, std::memory_order_acquire)) [[unlikely]] {
    return guarded(api_, [&] { run_on_spare(run); });
  }
  OrtStatus* const status = guarded(api_, [&] { first_->run(run); });
  first_is_busy_.store(false, std::memory_order_release);
  return status;
}

void Node::run_on_spare(OrtKernelContext& run) {
  std::unique_ptr<Runner> runner;
  if (const std::scoped_lock lock(spares_mutex_); !spares_.empty()) {
    runner = std::move(spares_.back());
    spares_.pop_back();
  }
  if (!runner) runner = std::make_unique<Runner>(*this);
  runner->run(run);
  const std::scoped_lock lock(spares_mutex_);
  spares_.push_back(std::move(runner));
}

}  // namespace dlop::bridge::ort

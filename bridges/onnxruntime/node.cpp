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

bool names_input(const OrtApi& api, const OrtKernelInfo& info, size_t index) {
  size_t size = 0;
  check(api, api.KernelInfo_GetInputName(&info, index, nullptr, &size));
  return size > 1;
}

}  // namespace

Node::Node(const OrtApi& api, const OrtKernelInfo& info, const Schema& schema, DLDeviceType platform)
    : api_(api),
      op_(schema.op),
      attributes_(read_attributes(api, info, op_)),
      allocator_(nullptr, api.ReleaseAllocator),
      device_{platform, 0},
      threads_(helper_threads(api, info, op_)) {
  check_expressible(op_);
  OrtAllocator* allocator = nullptr;
  check(api, api.KernelInfoGetAllocator(&info, OrtMemTypeDefault, &allocator));
  allocator_.reset(allocator);
  if (platform != kDLCPU) check(api, api.MemoryInfoGetId(allocator->Info(allocator), &device_.device_id));

  size_t count = 0;
  check(api, api.KernelInfo_GetInputCount(&info, &count));
  find_numbers(info, schema, count);
  find_inputs(info, schema, count);
  if (rules::any_has(rules::inputs_of(op_), DLOP_PARAM_MUT)) {
    copier_.emplace(api, info, *allocator->Info(allocator), platform);
  }
  check(api, api.KernelInfo_GetOutputCount(&info, &count));
  const std::vector<int64_t> absent = read_absent(api, info);
  for (size_t i = 0; i < count; ++i) {
    outputs_.push_back(std::ranges::count(absent, static_cast<int64_t>(i)) > 0 ? Declared::kUnnamed
                                                                               : declared(api, info, i));
  }
  if (op_.draws > 0) key_ = read_key(api, info, op_).value_or(DlopRandomKey{random_word()});
  first_ = std::make_unique<Runner>(*this);
}

Node::~Node() = default;

void Node::find_numbers(const OrtKernelInfo& info, const Schema& schema, size_t count) {
  for (size_t index = 0; index < std::min(count, schema.numbers.size()); ++index) {
    if (!names_input(api_, info, index)) continue;
    const DlopAttrParam& param = *schema.numbers[index];
    if ((param.flags & DLOP_ATTR_PARAM_FIXED) != 0) {
      refuse(op_, "'{}' must be an attribute and no input, since it may decide the outputs' number or ranks",
             param.name);
    }
    if (std::ranges::count(attributes_.values.all(), param.name, &DlopAttr::name) > 0) {
      refuse(op_, "'{}' is both an input and an attribute of the node", param.name);
    }
    numbers_.push_back({&param, index});
  }
}

void Node::find_inputs(const OrtKernelInfo& info, const Schema& schema, size_t count) {
  const std::vector<size_t> indices = schema.input_indices(count, attributes_.none);
  uint64_t identity = random_word();
  for (const size_t index : indices) {
    const DlopParam& param = rules::param_at(rules::inputs_of(op_), inputs_.size(), indices.size());
    Input& input = inputs_.emplace_back(Input{host::tensor({}), kNowhere});
    if (index == kNowhere || !names_input(api_, info, index)) continue;
    if (std::ranges::count(attributes_.none, param.name) > 0) {
      refuse(op_, "'{}' has a value, but 'dlop.none' names it", param.name);
    }
    input.index = index;
    if (rules::has(param, DLOP_PARAM_MUT)) continue;  // the op gets the buffer of its new value
    input.tensor.flags |= DLOP_TENSOR_READ_ONLY;
    int is_constant = 0;
    const OrtValue* value = nullptr;
    if (succeeded(api_, api_.KernelInfoGetConstantInput_tensor(&info, index, &is_constant, &value)) &&
        is_constant) {
      input.tensor.flags |= DLOP_TENSOR_VOUCHED;
      input.tensor.identity = identity++;
    }
  }
}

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

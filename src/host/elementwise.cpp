#include "host/elementwise.h"

#include <algorithm>

#include "expr/elementwise.h"
#include "registry/elementwise.h"

namespace dlop::impl {

SharedLibrary generator_for(DLDevice device) {
  const std::string type = device_type_name(device.device_type);
  try {
    return SharedLibrary::open_module("elementwise_" + type);
  } catch (const Error& error) {
    fail(DLOP_UNSUPPORTED, "cannot build elementwise kernels for {}: {}", type, error.what());
  }
}

ElementwisePlanner elementwise_planner(DLDevice device) {
  if (device.device_type == kDLCPU) return plan_cpu_elementwise;
  return generator_for(device).find<decltype(dlop_elementwise_planner)>("dlop_elementwise_planner")();
}

void ElementwiseRunner::run(Launch& launch, const DlopCall& call, const DlopElementwise* function) {
  if (!plan_ || function != planned_) {
    plan_.reset();
    function_ = expr::validated(function);
    plan_ = elementwise_planner(launch.device())(function_);
    planned_ = function;
  }
  if (call.num_inputs != function_.num_inputs || call.num_outputs != function_.num_outputs ||
      call.num_attrs != function_.num_attrs) {
    refuse("elementwise: the function has {} inputs, {} attributes and {} outputs; got {}, {} and {}",
           function_.num_inputs, function_.num_attrs, function_.num_outputs, call.num_inputs, call.num_attrs,
           call.num_outputs);
  }

  const DLTensor* tensors[2 * expr::kMaxOperands];
  const DLTensor* leader = nullptr;
  const int count = call.num_inputs + call.num_outputs;
  for (int i = 0; i < count; ++i) {
    const bool is_input = i < call.num_inputs;
    const DlopTensor* tensor = is_input ? call.inputs[i] : call.outputs[i - call.num_inputs];
    tensors[i] = tensor != nullptr ? &tensor->dl : nullptr;
    if (tensor == nullptr && is_input) refuse("elementwise: input {} is absent", i);
    if (tensor == nullptr) continue;
    if (tensor->format != DLOP_FORMAT_DENSE || !is_float(tensor->dl.dtype) ||
        tensor->dl.dtype != tensors[0]->dtype ||
        !std::ranges::equal(shape_of(tensor->dl), shape_of(*tensors[0]))) {
      refuse("elementwise: the tensors must be dense, with one shape and one float dtype; got {} and {}",
             describe(*tensors[0]), describe(tensor->dl));
    }
    if (!is_input && leader == nullptr) leader = tensors[i];
  }
  double attrs[expr::kMaxOperands];
  std::transform(call.attrs, call.attrs + call.num_attrs, attrs, number_of);
  if (leader != nullptr && element_count(*leader) > 0) {
    plan_->run(launch, {{tensors, static_cast<size_t>(count)}, leader, attrs});
  }
}

}  // namespace dlop::impl

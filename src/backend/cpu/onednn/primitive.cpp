#include "backend/cpu/onednn/primitive.h"

#include <omp.h>
#include <oneapi/dnnl/dnnl_debug.h>

namespace dlop::impl::cpu {

const dnnl::engine& engine() {
  static const auto* const cpu = new dnnl::engine(dnnl::engine::kind::cpu, 0);  // plans may outlive statics
  return *cpu;
}

dnnl::memory::data_type onednn_type(DLDataType dtype) {
  using enum dnnl::memory::data_type;
  if (dtype == kF32) return f32;
  if (dtype == kF16) return f16;
  if (dtype == kBf16) return bf16;
  if (dtype == kI8) return s8;
  return dtype == kU8 ? u8 : undef;
}

ThreadScope::ThreadScope(int threads) : before_(omp_get_max_threads()), changed_(threads != before_) {
  if (changed_) omp_set_num_threads(threads);
}

ThreadScope::~ThreadScope() {
  if (changed_) omp_set_num_threads(before_);
}

dnnl::primitive_attr attributes(bool accumulate, DlopActivation activation) {
  using enum dnnl::algorithm;
  dnnl::post_ops steps;
  if (accumulate) steps.append_sum();
  switch (activation) {
    case DLOP_ACTIVATION_GELU:
      steps.append_eltwise(eltwise_gelu_erf, 0, 0);
      break;
    case DLOP_ACTIVATION_GELU_TANH:
      steps.append_eltwise(eltwise_gelu_tanh, 0, 0);
      break;
    case DLOP_ACTIVATION_SILU:
      steps.append_eltwise(eltwise_swish, 1, 0);
      break;
    case DLOP_ACTIVATION_SIGMOID:
      steps.append_eltwise(eltwise_logistic, 0, 0);
      break;
    case DLOP_ACTIVATION_TANH:
      steps.append_eltwise(eltwise_tanh, 0, 0);
      break;
    default:
      break;
  }
  dnnl::primitive_attr result;
  result.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  result.set_post_ops(steps);
  return result;
}

bool is_fast(const dnnl::primitive_desc_base& description) {
  return description && !std::string_view(description.impl_info_str()).starts_with("ref");
}

Primitive::Primitive(const dnnl::primitive_desc_base& description, std::initializer_list<Argument> arguments)
    : primitive_(description.get()),
      stream_(engine()),
      scratchpad_bytes_(description.scratchpad_desc().get_size()) {
  const auto add = [&](const Argument& argument) {
    dnnl::memory& memory = memories_.emplace_back();
    if (argument.layout.is_zero()) return;
    memory = dnnl::memory(argument.layout, engine(), DNNL_MEMORY_NONE);
    used_.push_back({argument.role, memory.get()});
  };
  for (const Argument& argument : arguments) add(argument);
  add({DNNL_ARG_SCRATCHPAD, description.scratchpad_desc()});
}

void* Primitive::take_scratchpad(Launch& launch) const {
  return scratchpad_bytes_ > 0 ? launch.workspace(scratchpad_bytes_) : nullptr;
}

void Primitive::run(void* scratchpad, std::initializer_list<void*> data) {
  for (size_t i = 0; i < memories_.size(); ++i) {
    if (memories_[i]) memories_[i].set_data_handle(i < data.size() ? data.begin()[i] : scratchpad);
  }
  // On OpenMP, the work is done when this returns.
  const dnnl_status_t status =
      dnnl_primitive_execute(primitive_.get(), stream_.get(), static_cast<int>(used_.size()), used_.data());
  if (status != dnnl_success) {
    fail(status == dnnl_out_of_memory ? DLOP_OUT_OF_MEMORY : DLOP_FAILED, "oneDNN failed with {}",
         dnnl_status2str(status));
  }
}

}  // namespace dlop::impl::cpu

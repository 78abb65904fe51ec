#pragma once

#include "internals.h"
#include "operand.h"
#include "services.h"

namespace dlop::torch {

// A pipeline, and the tensors of the step that it is running. One thread uses it at a time.
class Stepper {
 public:
  Stepper(const std::vector<DlopStage>& stages, uint32_t flags)
      : pipeline_(services_.context(), stages, flags) {}

  host::Pipeline& pipeline() { return pipeline_; }

  // Adds the next buffer of the step. It may be null.
  void give(Tensor tensor) { buffers_.emplace_back(std::move(tensor)); }
  bool wants_gradient(size_t given) const { return need_of(buffers_[given].handle()) == Need::kRecording; }
  // Describes those that were given, in order. The list lasts until `clear`.
  const std::vector<const DlopTensor*>& view_given(std::span<const int32_t> written = {});

  // Fills in the rest of `step`, and runs it without the GIL. `key` is null if no op is random.
  const DlopStepResult& run(DlopStep step, bool forward, Handle key);

  // Results that share a buffer share a version counter too, so that autograd notices a write to any of them.
  nb::object result(const DlopStepTensor& tensor);

  // Lets go of every tensor.
  void clear();

 private:
  static DlopStatus allocate_buffer(void* self, int32_t buffer, DLTensor* tensor);
  static void release_buffer(void* self, int32_t buffer);

  Services services_;
  host::Pipeline pipeline_;
  std::vector<Operand> buffers_;  // those that were given
  std::vector<const DlopTensor*> views_;
  std::vector<Tensor> made_;
  std::vector<bool> shown_;  // which of `made_` are results already
};

}  // namespace dlop::torch

#include "stepping.h"

#include <cmath>

DlopStage standard(const char* op, uint64_t absent, const DlopAttr* attr) {
  return {sizeof(DlopStage), &host::find_op(host::load(STANDARD_OPS), op), attr, attr != nullptr, absent};
}

Step::Step(std::vector<const DlopTensor*> ins, bool wants_gradients)
    : DlopStep{sizeof(DlopStep)}, ins_(std::move(ins)), wanted_(ins_.size(), wants_gradients) {
  inputs = ins_.data();
  num_inputs = static_cast<int32_t>(ins_.size());
  wanted = wanted_.data();
  allocate_context = this;
  allocate = [](void* self, int32_t buffer, DLTensor* tensor) -> DlopStatus {
    Step& step = *static_cast<Step*>(self);
    ++step.allocations;
    try {
      tensor->data = (step.buffers[buffer] = Floats(count_of(*tensor), NAN)).data();
    } catch (const std::bad_alloc&) {
      return DLOP_OUT_OF_MEMORY;
    }
    return DLOP_OK;
  };
  release = [](void* self, int32_t buffer) { static_cast<Step*>(self)->buffers.erase(buffer); };
}

void Step::follow(const DlopStepResult& result, std::vector<const DlopTensor*> grads, bool donate) {
  for (int32_t i = 0; i < result.num_saved; ++i) {
    const DLTensor* tensor = result.saved[i].tensor;
    saved_.push_back(tensor != nullptr ? &kept_.emplace_back(tensor->data, sizes_of(*tensor)) : nullptr);
  }
  grads_ = std::move(grads);
  donated_.assign(grads_.size(), donate);
  key_ = result.random;
  saved = saved_.data();
  num_saved = result.num_saved;
  gradients = grads_.data();
  num_gradients = static_cast<int32_t>(grads_.size());
  donated = donated_.data();
  random = &key_;
}

Floats elements(const DlopStepTensor& result) {
  const DlopTensor tensor = host::tensor(*result.tensor);
  return elements(&tensor);
}

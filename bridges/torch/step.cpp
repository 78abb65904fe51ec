#include "step.h"

#include <algorithm>

namespace dlop::torch {
namespace {

bool has_shape(Handle tensor, const DLTensor& dl) {
  return ask(shim.dim, tensor) == dl.ndim &&
         std::equal(dl.shape, dl.shape + dl.ndim, ask(shim.sizes, tensor));
}

}  // namespace

const std::vector<const DlopTensor*>& Stepper::view_given(std::span<const int32_t> written) {
  for (Operand& operand : buffers_) {
    const auto index = static_cast<int32_t>(views_.size());
    try {
      views_.push_back(operand.view(std::ranges::count(written, index) > 0));
    } catch (const host::Error& error) {
      fail(error.status(), "Sequential: tensor " + std::to_string(index) + " of a step " + error.what());
    }
  }
  return views_;
}

DlopStatus Stepper::allocate_buffer(void* self, int32_t /*buffer*/, DLTensor* tensor) try {
  return static_cast<Stepper*>(self)->made_.emplace_back(allocate(*tensor)) != nullptr ? DLOP_OK
                                                                                       : DLOP_OUT_OF_MEMORY;
} catch (const std::exception&) {
  return DLOP_FAILED;
}

void Stepper::release_buffer(void* self, int32_t buffer) {
  Stepper& stepper = *static_cast<Stepper*>(self);
  if (buffer < std::ssize(stepper.buffers_)) {
    stepper.buffers_[buffer] = Operand(nullptr);
  } else {
    stepper.made_[buffer - stepper.buffers_.size()].reset();
  }
}

const DlopStepResult& Stepper::run(DlopStep step, bool forward, Handle key) {
  const DLDevice device = step.inputs[0]->dl.device;
  DlopRandomKey random{};
  if (key != nullptr) {
    Operand words(Tensor(ask(shim.new_handle, key)));
    random = key_in(words.view(false)->dl, 0);
    step.random = &random;
  }
  step.allocate = allocate_buffer;
  step.release = release_buffer;
  step.allocate_context = this;
  step.stream = device.device_type == kDLCPU ? nullptr : ask(shim.cuda_stream, device.device_id);
  services_.begin_call();
  const nb::gil_scoped_release released;
  const DlopStepResult& result = forward ? pipeline_.forward(step) : pipeline_.backward(step);
  shown_.resize(made_.size());
  return result;
}

nb::object Stepper::result(const DlopStepTensor& tensor) {
  if (tensor.tensor == nullptr) return nb::none();
  const DLTensor& dl = *tensor.tensor;
  const auto made = tensor.buffer - std::ssize(buffers_);
  Handle whole = made < 0 ? buffers_[tensor.buffer].handle() : made_[made].get();
  const bool is_first = made >= 0 && !shown_[made];
  if (is_first) shown_[made] = true;
  if (has_shape(whole, dl)) return to_python(whole);
  if (is_first) {
    // Autograd would forbid writes to a view, and this is none.
    Handle reshaped = nullptr;
    check(shim.reinterpret(whole, dl.ndim, dl.shape, dl.strides, 0, &reshaped));
    made_[made].reset(reshaped);
    return to_python(reshaped);
  }
  nb::list shape;
  for (const int64_t size : std::span(dl.shape, dl.ndim)) shape.append(size);
  return to_python(whole).attr("detach")().attr("view")(shape);
}

void Stepper::clear() {
  buffers_.clear();
  views_.clear();
  made_.clear();
  shown_.clear();
}

}  // namespace dlop::torch

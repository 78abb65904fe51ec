#include "host/helpers/operands.h"

#include <fmt/ranges.h>

#include <algorithm>

namespace dlop::impl {

View checked_input(const HelperSite& site, const DLTensor* tensor, const char* name) {
  if (tensor == nullptr) refuse("'{}' must not be null", name);
  check_layout(*tensor, name);
  if (tensor->device != site.launch.device()) {
    refuse("'{}' must be on the call's device, {}; got {}", name, describe(site.launch.device()),
           describe(tensor->device));
  }
  if (tensor->data == nullptr && !is_empty(*tensor)) {
    refuse("'{}' is {}, but its data is null", name, describe(*tensor));
  }
  return View(*tensor);
}

View checked_output(const HelperSite& site, const DLTensor* tensor, const char* name) {
  View view = checked_input(site, tensor, name);
  if (may_overlap_itself(view)) {
    refuse("'{}' is written, so its elements must not share memory; got {} with strides [{}]", name,
           describe(view), fmt::join(view.strides, view.strides + view.ndim, ", "));
  }
  return view;
}

void check_float(const DLTensor& tensor, const char* name) {
  if (!is_float(tensor.dtype)) refuse("'{}' must be f32, f64, f16 or bf16; got {}", name, describe(tensor));
}

void check_same_dtype(const DLTensor& tensor, const char* name, const DLTensor& model,
                      const char* model_name) {
  if (tensor.dtype != model.dtype) {
    refuse("'{}' must be {}, since '{}' is {}; got {}", name, describe(model.dtype), model_name,
           describe(model), describe(tensor));
  }
}

void check_activation(DlopActivation activation) {
  if (activation < DLOP_ACTIVATION_NONE || activation > DLOP_ACTIVATION_TANH) {
    refuse("'activation' must be one of DLOP_ACTIVATION_*; got {}", activation);
  }
}

void raise_rank(View& tensor, int rank) {
  const int added = rank - tensor.ndim;
  for (int i = rank - 1; i >= 0; --i) {
    tensor.shape[i] = i >= added ? tensor.shape[i - added] : 1;
    tensor.strides[i] = i >= added ? tensor.strides[i - added] : 0;
  }
  tensor.ndim = rank;
}

View staged_copy(const HelperSite& site, const DLTensor& tensor) {
  View copy = site.launch.scratch(tensor.dtype, shape_of(tensor));
  site.backend.copy(site.launch, tensor, copy);
  return copy;
}

void make_dense(const HelperSite& site, View& tensor) {
  if (!is_dense_and_aligned(tensor)) tensor = staged_copy(site, tensor);
  tensor.set_dense_strides();
}

void fill_with_zeros(const HelperSite& site, const DLTensor& tensor) {
  if (is_empty(tensor)) return;
  if (is_dense(tensor)) return site.backend.zero(site.launch, tensor.data, byte_count(tensor));
  View zero = site.launch.scratch(tensor.dtype, {});
  site.backend.zero(site.launch, zero.data, byte_count(zero));
  zero.broadcast_to(shape_of(tensor));
  site.backend.copy(site.launch, zero, tensor);
}

Destination::Destination(const HelperSite& site, const DLTensor& target, bool staged)
    : site_(site),
      target_(target),
      view_(staged ? site.launch.scratch(target.dtype, shape_of(target)) : View(target)) {
  if (is_dense(view_)) view_.set_dense_strides();
}

void Destination::finish() const {
  if (view_.data != target_.data) site_.backend.copy(site_.launch, view_, target_);
}

bool overlaps_any(const DLTensor& target, std::initializer_list<const DLTensor*> inputs) {
  return std::ranges::any_of(
      inputs, [&](const DLTensor* input) { return input != nullptr && may_overlap(*input, target); });
}

Destination dense_destination(const HelperSite& site, const DLTensor& target,
                              std::initializer_list<const DLTensor*> inputs) {
  return {site, target, !is_dense_and_aligned(target) || overlaps_any(target, inputs)};
}

}  // namespace dlop::impl

#include "host/backward.h"

#include "host/arguments.h"
#include "host/outputs.h"

namespace dlop::impl {
namespace {

bool same_type(const DLTensor& a, const DLTensor& b) {
  return a.dtype == b.dtype && std::ranges::equal(shape_of(a), shape_of(b));
}

// The real parts of a complex tensor for `part` 0, and the imaginary ones for 1.
View complex_part(const DLTensor& tensor, int part) {
  View parts(tensor);
  parts.dtype = {kDLFloat, static_cast<uint8_t>(tensor.dtype.bits / 2), 1};
  if (element_count(parts) == 0) return parts;
  parts.data = first_element(parts) + part * element_bytes(parts.dtype);
  for (int dim = 0; dim < parts.ndim; ++dim) parts.strides[dim] *= parts.shape[dim] > 1 ? 2 : 0;
  return parts;
}

void sum_gradient(const HelperSite& site, const DLTensor& from, const DLTensor& to) {
  if (from.dtype.code != kDLComplex) return sum_helper(site, &from, &to);
  for (const int part : {0, 1}) {
    const View source = complex_part(from, part), target = complex_part(to, part);
    sum_helper(site, &source, &target);
  }
}

}  // namespace

void Backward::run(const Op& op, const DlopAttr* attrs, const DlopArguments& forward,
                   const DlopArguments& gradients, bool any_order) {
  read_input_shapes(op, forward, shapes_);
  check_arguments(gradients);
  form_ = &form_for(op, forward);
  if (form_->backward == nullptr) fail(DLOP_UNSUPPORTED, "it has no backward");
  inference_.run(*form_, attrs, shapes_, 0);
  wiring_.assign(*form_, static_cast<int>(shapes_.size()), static_cast<int>(inference_.outputs().size()));
  if (gradients.num_inputs > std::ssize(inference_.outputs()) + std::ssize(wiring_.written()) ||
      gradients.num_outputs > std::ssize(shapes_)) {
    refuse("it has {} inputs and {} outputs; got gradients for {} and {}", shapes_.size(),
           inference_.outputs().size(), gradients.num_outputs, gradients.num_inputs);
  }
  if (form_->backward->draws > 0 && forward.random == nullptr)
    refuse("its backward needs the forward's random key");

  const std::span given(forward.inputs, forward.num_inputs);
  const auto first = std::ranges::find_if(given, [](auto* tensor) { return tensor != nullptr; });
  resource_.set_device(first == given.end() ? kCpu : computing_device((*first)->dl.device));
  const RunScope scope(resource_, gradients.stream);
  gradients_ = &gradients;
  num_kept_ = 0;
  wire_inputs(forward);
  const uint64_t unwanted = wire_outputs(forward);
  try {
    bind(attrs);
    call_->allow_any_order(any_order);
    call_->run({sizeof(DlopArguments), inputs_.data(), outputs_.data(), static_cast<int32_t>(inputs_.size()),
                static_cast<int32_t>(outputs_.size()), unwanted, allocate, this, gradients.stream,
                forward.random});
  } catch (...) {
    rethrow_about(form_->backward->name);
  }

  results_.assign(shapes_.size(), nullptr);
  const DlopResult& raw = call_->result();
  for (int i = 0; i < raw.num_outputs; ++i) {
    if (targets_[i].wanted && raw.outputs[i] != nullptr) deliver(forward, targets_[i], *raw.outputs[i]);
  }
  result_ = {sizeof result_, raw.form, results_.data(), static_cast<int32_t>(results_.size()), raw.random};
}

void Backward::bind(const DlopAttr* attrs) {
  const Op& op = static_cast<const Op&>(*form_->backward);
  attrs_.clear();
  for (const int index : wiring_.attributes()) attrs_.push_back(attrs[index]);
  if (call_ && &call_->op() == &op) return call_->rebind(attrs_.data(), op.num_attrs);
  call_ = std::make_unique<BoundCall>(context_, op, attrs_.data(), op.num_attrs,
                                      BoundCall::Options{.copy_views = true});
}

void Backward::wire_inputs(const DlopArguments& forward) {
  inputs_.clear();
  for (const auto& [role, at, param, optional] : wiring_.sources()) {
    inputs_.push_back(role == DLOP_WIRE_INPUT    ? tensor_at(forward.inputs, forward.num_inputs, at)
                      : role == DLOP_WIRE_OUTPUT ? tensor_at(forward.outputs, forward.num_outputs, at)
                                                 : output_gradient(forward, at, optional));
  }
}

const DlopTensor* Backward::output_gradient(const DlopArguments& forward, int output, bool optional) {
  const std::span<const DlopShape> outputs = inference_.outputs();
  const int written = output < std::ssize(outputs) ? -1 : wiring_.written()[output - outputs.size()];
  const TensorSpec& spec =
      written < 0 ? spec_at(form_->parsed->outputs, output, outputs.size()) : input_spec(written);
  const DlopTensor* given = tensor_at(gradients_->inputs, gradients_->num_inputs, output);
  const DlopShape& shape = written < 0 ? outputs[output] : shapes_[written];
  if (shape.ndim < 0 || (given == nullptr && optional)) return given;

  View wanted(nullptr, resource_.device(), shape.dtype, {shape.dims, static_cast<size_t>(shape.ndim)});
  if (spec.has(DLOP_PARAM_DATA_DEPENDENT)) {
    const DlopTensor* value = tensor_at(forward.outputs, forward.num_outputs, output);
    if (value == nullptr && given != nullptr) return given;
    if (value == nullptr)
      refuse("its backward needs '{}' or its gradient, whose size depends on the data", spec.name);
    check_tensor(*value, spec.name);
    wanted.assign_dense(resource_.device(), shape.dtype, shape_of(value->dl));
  }
  if (given != nullptr) {
    check_tensor(*given, spec.name);
    if (same_type(given->dl, wanted)) return given;
    refuse(
        "the gradient of '{}' must be {}; got {}",
        written < 0 ? name_at(form_->parsed->outputs, output, outputs.size()) : "new_" + input_name(written),
        describe(wanted), describe(given->dl));
  }
  if (spec.format != DLOP_FORMAT_DENSE)
    refuse("the gradient of the sparse output '{}' is missing", spec.name);
  View zero = resource_.scratch(shape.dtype, {});
  resource_.backend().zero(resource_, zero.data, byte_count(zero));
  zero.broadcast_to(shape_of(wanted));
  return keep(zero);
}

bool Backward::was_broadcast(int input) const {
  const InputMatcher& matched = inference_.inputs();
  return input_spec(input).has(DLOP_PARAM_BATCHED) &&
         !std::ranges::equal(std::span(shapes_[input].dims, matched.batch_rank(input)), matched.batch());
}

uint64_t Backward::wire_outputs(const DlopArguments& forward) {
  const rules::Places places(rules::inputs_of(*form_), shapes_.size());
  const auto is_wanted = [&](int input) {
    return (gradients_->unwanted >> places.index(input) & 1) == 0 && shapes_[input].ndim >= 0;
  };
  outputs_.clear();
  targets_.clear();
  for (const auto& [input, param] : wiring_.targets()) {
    const bool wanted = is_wanted(input);
    const Target& target = targets_.emplace_back(Target{input, wanted, !wanted || was_broadcast(input)});
    const DlopTensor* given =
        wanted ? tensor_at(gradients_->outputs, gradients_->num_outputs, input) : nullptr;
    if (given != nullptr) {
      const std::string& name = input_spec(input).name;
      check_tensor(*given, name);
      if (!same_type(given->dl, forward.inputs[input]->dl) || (given->flags & DLOP_TENSOR_READ_ONLY) != 0) {
        refuse("the gradient of '{}' must be a writable {}; got {}", name,
               describe(forward.inputs[input]->dl), describe(given->dl));
      }
    } else if (wanted && gradients_->allocate == nullptr) {
      refuse("no tensor was given for the gradient of '{}', and no allocator", input_name(input));
    }
    outputs_.push_back(target.via_workspace ? nullptr : given);
  }
  return wiring_.unwanted(is_wanted);
}

DlopStatus Backward::allocate(void* self, int32_t output, DlopPart part, DLTensor* tensor) {
  auto& backward = *static_cast<Backward*>(self);
  const Target& target = backward.targets_[output];
  const DlopArguments& gradients = *backward.gradients_;
  if (!target.via_workspace)
    return gradients.allocate(gradients.allocate_context, target.input, part, tensor);
  return backward.resource_.table().workspace(&backward.resource_.table(), byte_count(*tensor),
                                              &tensor->data);
}

void Backward::deliver(const DlopArguments& forward, const Target& target, const DlopTensor& gradient) {
  const DLTensor& input = forward.inputs[target.input]->dl;
  const std::string& name = input_spec(target.input).name;
  if (target.via_workspace ? gradient.format != DLOP_FORMAT_DENSE : !same_type(gradient.dl, input)) {
    fail(DLOP_FAILED, "its backward must give '{}' the gradient {}; got {} {}", name, describe(input),
         format_name(gradient.format), describe(gradient.dl));
  }
  const DlopTensor*& result = results_[target.input];
  result = &gradient;
  if (!target.via_workspace) return;
  if (const DlopTensor* given = tensor_at(gradients_->outputs, gradients_->num_outputs, target.input)) {
    result = keep(given->dl);
  } else {
    View total(nullptr, resource_.device(), input.dtype, shape_of(input));
    allocate_part(*gradients_, target.input, DLOP_PART_DENSE, total, name);
    result = keep(total);
  }
  sum_gradient(resource_.site(), gradient.dl, result->dl);
}

const DlopTensor* Backward::keep(const DLTensor& tensor) {
  if (num_kept_ == kept_.size()) kept_.emplace_back();
  auto& [view, kept] = kept_[num_kept_++];
  view.assign(tensor);
  kept = {.struct_size = sizeof kept, .dl = view};
  return &kept;
}

}  // namespace dlop::impl

#include "registry/input_matcher.h"

#include <fmt/ranges.h>

#include "base/dtype.h"
#include "base/error.h"

namespace dlop::impl {

using Dim = DimSpec::Kind;

void InputMatcher::match(Bindings& bindings, std::span<const DlopShape> inputs) {
  bindings_ = &bindings;
  signature_ = &bindings.signature();
  inputs_ = inputs;
  places_ = places_of(signature_->inputs, inputs.size());
  types_.clear();
  for (const TypeVariable& variable : signature_->type_variables) {
    types_.push_back({variable.attr < 0 ? DLDataType{} : bindings.attrs()[variable.attr].as.dtype, -1});
  }
  batch_.clear();
  batch_owners_.clear();
  batch_ranks_.assign(inputs.size(), 0);

  const int count = static_cast<int>(inputs.size());
  for (const int param : signature_->match_order) {
    for (const DimSpec& dim : signature_->inputs[param].dims) {
      // Empty lists give an `each` name no sizes, whose sum is 0.
      if (dim.kind == Dim::Each && places_.length() == 0) bindings[dim.reference].input = 0;
    }
    for (const int input : places_.of(param)) {
      if (inputs[input].ndim < 0) continue;
      match_dtype(input);
      bind_dims(input);
    }
  }
  // Constraints come first, since they guard the divisions in computed sizes.
  bindings.check_constraints();
  for (int input = 0; input < count; ++input) {
    if (inputs[input].ndim >= 0) check_computed_dims(input);
  }
}

bool InputMatcher::is_settled(const DimSpec& spec, int input) const {
  if (spec.kind != Dim::Each && spec.kind != Dim::EachGroup) return bindings_->is_bound(spec.reference);
  return places_.item(input) < std::ssize((*bindings_)[spec.reference].ends);
}

std::span<const DlopDim> InputMatcher::sizes_of(const DimSpec& spec, int input) const {
  return spec.kind == Dim::Each ? bindings_->entry(spec.reference, places_.item(input))
                                : bindings_->list(spec.reference, places_.item(input));
}

void InputMatcher::match_dtype(int input) {
  const TensorSpec& spec = spec_of(input);
  const DLDataType dtype = inputs_[input].dtype;
  if (spec.type_variable < 0) {
    if (dtype != spec.dtype) mismatch(input, "");
    return;
  }
  const TypeVariable& variable = signature_->type_variables[spec.type_variable];
  BoundType& bound = types_[spec.type_variable];
  if (bound.dtype.bits == 0) {
    if (std::ranges::find(variable.allowed, dtype) == variable.allowed.end()) {
      refuse("'{}' must be {}; got {}", name_of(input), describe(variable.allowed), describe(inputs_[input]));
    }
    bound = {dtype, input};
  } else if (dtype != bound.dtype) {
    if (variable.attr < 0) mismatch_with(input, bound.input);
    mismatch(input, fmt::format(", since '{}' is {}", variable.name, describe(bound.dtype)));
  }
}

// Shares out the input's dimensions, and calls `visit(spec's dim, its dimensions)` for each in order.
template <typename Visit>
void InputMatcher::walk(int input, Visit visit) {
  const std::span<const DimSpec> specs = spec_of(input).dims;
  const std::span<const DlopDim> dims(inputs_[input].dims, inputs_[input].ndim);
  const auto known_length = [&](const DimSpec& spec) -> int64_t {
    if (spec.kind == Dim::Batch) return -1;
    if (!spec.is_group()) return 1;
    return is_settled(spec, input) ? std::ssize(sizes_of(spec, input)) : -1;
  };
  const auto walk_part = [&](std::span<const DimSpec> part, std::span<const DlopDim> sizes) {
    int64_t known = 0;
    bool open = false;
    for (const DimSpec& spec : part) {
      known += std::max<int64_t>(known_length(spec), 0);
      open |= known_length(spec) < 0;
    }
    const int64_t rest = std::ssize(sizes) - known;
    if (open ? rest < 0 : rest != 0) {
      if (part.size() < specs.size()) mismatch(input, "");
      mismatch(input,
               fmt::format(", with {}{} dimension{}", open ? "at least " : "", known, known == 1 ? "" : "s"));
    }
    for (const DimSpec& spec : part) {
      const int64_t length = known_length(spec) < 0 ? rest : known_length(spec);
      if (length > std::ssize(sizes)) mismatch(input, "");
      visit(spec, sizes.first(length));
      sizes = sizes.subspan(length);
    }
  };

  const size_t anchor =
      std::ranges::find_if(specs, [](auto& spec) { return spec.axis >= 0; }) - specs.begin();
  if (anchor == specs.size()) return walk_part(specs, dims);
  const int64_t rank = std::ssize(dims);
  const int64_t axis = bindings_->evaluate(specs[anchor].axis);
  if (axis < -rank || axis >= rank) {
    refuse("'{}' must be a dimension of '{}', which is {}; got {}",
           signature_->exprs[specs[anchor].axis].text, name_of(input), describe(inputs_[input]), axis);
  }
  const int64_t position = axis < 0 ? axis + rank : axis;
  walk_part(specs.first(anchor), dims.first(position));
  walk_part(specs.subspan(anchor), dims.subspan(position));
}

void InputMatcher::bind_dims(int input) {
  walk(input, [&](const DimSpec& spec, std::span<const DlopDim> dims) {
    if (spec.kind == Dim::Any || spec.kind == Dim::Computed) return;
    if (spec.kind == Dim::Batch) return broadcast(input, dims);
    const Reference& name = spec.reference;
    const bool per_entry = spec.kind == Dim::Each || spec.kind == Dim::EachGroup;
    if (!is_settled(spec, input)) {
      Bindings::Binding& binding = (*bindings_)[name];
      if (binding.input < 0) binding.input = input;
      for (const DlopDim dim : dims) binding.dims.push_back(dim);
      if (per_entry) binding.ends.push_back(binding.dims.size());
      return;
    }
    const auto equal = [&](DlopDim a, DlopDim b) { return bindings_->table().require_equal(a, b); };
    if (std::ranges::equal(sizes_of(spec, input), dims, equal)) return;
    if (name.is_attr) mismatch(input, "");
    mismatch_with(input, (*bindings_)[name].input + (per_entry ? places_.item(input) : 0));
  });
}

void InputMatcher::check_computed_dims(int input) {
  const TensorSpec& tensor = spec_of(input);
  if (std::ranges::none_of(tensor.dims, [](auto& spec) { return spec.kind == Dim::Computed; })) return;
  const int item = places_.item(input);
  walk(input, [&](const DimSpec& spec, std::span<const DlopDim> dims) {
    if (spec.kind != Dim::Computed) return;
    const DlopDim wanted = bindings_->evaluate(spec.expr, item);
    if (bindings_->table().require_equal(wanted, dims[0])) return;
    const Expr& expr = signature_->exprs[spec.expr];
    if (expr.kind == Expr::Kind::Number) mismatch(input, "");
    mismatch(input, fmt::format(", where {} is {} since {}", expr.text, wanted,
                                bindings_->describe_names({spec.expr})));
  });
}

void InputMatcher::broadcast(int input, std::span<const DlopDim> dims) {
  batch_ranks_[input] = static_cast<int>(dims.size());
  if (dims.size() > batch_.size()) {
    batch_owners_.insert(batch_owners_.begin(), dims.size() - batch_.size(), input);
    batch_.insert(batch_.begin(), dims.size() - batch_.size(), 1);
  }
  size_t at = batch_.size() - dims.size();
  for (const DlopDim dim : dims) {
    if (dim != 1 && batch_[at] != 1 && !bindings_->table().require_equal(batch_[at], dim)) {
      const int other = batch_owners_[at];
      refuse("'{}' must be {} with a '...' that broadcasts with that of '{}', which is {}; got {}",
             name_of(input), expected(input), name_of(other), describe(inputs_[other]),
             describe(inputs_[input]));
    }
    if (batch_[at] == 1 || (dim != 1 && !DLOP_DIM_IS_NUMBER(batch_[at]) && DLOP_DIM_IS_NUMBER(dim))) {
      batch_[at] = dim;
      batch_owners_[at] = input;
    }
    ++at;
  }
}

std::string InputMatcher::expected(int input) const {
  const TensorSpec& tensor = spec_of(input);
  std::vector<std::string> dims;
  for (const DimSpec& spec : tensor.dims) {
    const Reference& name = spec.reference;
    dims.emplace_back(spec.text);
    const bool per_entry = spec.kind == Dim::Each || spec.kind == Dim::EachGroup;
    if ((!per_entry && spec.kind != Dim::Size && spec.kind != Dim::Group) || !is_settled(spec, input))
      continue;
    if (!name.is_attr && (*bindings_)[name].input + (per_entry ? places_.item(input) : 0) == input) continue;
    std::vector<std::string> sizes;
    std::ranges::transform(sizes_of(spec, input), std::back_inserter(sizes), describe_dim);
    dims.back() += !spec.is_group() ? "=" + sizes[0] : fmt::format("=[{}]", fmt::join(sizes, ", "));
  }
  const DLDataType dtype = tensor.type_variable < 0 ? tensor.dtype : types_[tensor.type_variable].dtype;
  return fmt::format("{}[{}]", describe(dtype), fmt::join(dims, ", "));
}

void InputMatcher::mismatch(int input, std::string_view reason) const {
  refuse("'{}' must be {}{}; got {}", name_of(input), expected(input), reason, describe(inputs_[input]));
}

void InputMatcher::mismatch_with(int input, int other) const {
  if (other == input) mismatch(input, "");
  mismatch(input, fmt::format(", since '{}' is {}", name_of(other), describe(inputs_[other])));
}

}  // namespace dlop::impl

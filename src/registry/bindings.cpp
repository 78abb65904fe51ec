#include "registry/bindings.h"

#include <fmt/ranges.h>

#include "base/error.h"
#include "base/layout.h"

namespace dlop::impl {

// An attribute can hold any 64 bits, some of which would read as a symbol.
DlopDim Bindings::as_size(int64_t value, int attr) const {
  if ((symbolic_ >> attr & 1) != 0 ? !table_.is_valid(value) : value > kMaxExtent || value < -kMaxExtent) {
    refuse("attribute '{}' is used as a size, so must be within 2^62 of zero; got {}",
           signature_->attrs[attr].name, value);
  }
  return value;
}

void Bindings::reset(const Signature& signature, const DlopAttr* attrs, int32_t num_symbols,
                     size_t num_inputs, uint64_t symbolic) {
  signature_ = &signature;
  attrs_ = attrs;
  num_inputs_ = num_inputs;
  symbolic_ = symbolic;
  table_.reset(num_symbols);
  if (variables_.size() < signature.variables.size()) variables_.resize(signature.variables.size());
  for (Binding& binding : variables_) {
    binding.input = -1;
    binding.dims.clear();
    binding.ends.clear();
  }
}

std::span<const DlopDim> Bindings::entry(const Reference& reference, int item) const {
  const Binding& binding = variables_[reference.index];
  const size_t begin = item == 0 ? 0 : binding.ends[item - 1];
  return std::span(binding.dims).subspan(begin, binding.ends[item] - begin);
}

std::span<const DlopDim> Bindings::list(const Reference& reference, int item) const {
  if (!reference.is_attr) {
    const bool varies = signature_->variables[reference.index].kind == Variable::Kind::EachGroup;
    return varies ? entry(reference, item) : variables_[reference.index].dims;
  }
  const DlopAttr& attr = attrs_[reference.index];
  const std::span items(attr.as.ints, attr.count);
  for (const int64_t each : items) as_size(each, reference.index);
  return items;
}

DlopDim Bindings::evaluate(int expr, int item) {
  try {
    return compute(signature_->exprs[expr], item);
  } catch (const Error& error) {
    refuse("cannot work out {} with {}: {}", signature_->exprs[expr].text, describe_names({expr}),
           error.what());
  }
}

DlopDim Bindings::compute(const Expr& expr, int item) {
  if (expr.kind == Expr::Kind::Number) return expr.number;
  if (expr.kind == Expr::Kind::Binary) {
    const DlopDim left = compute(signature_->exprs[expr.left], item);
    return table_.combine(expr.op, left, compute(signature_->exprs[expr.right], item));
  }
  const Reference& reference = expr.reference;
  if (!is_bound(reference)) return kUnbound;
  if (reference.is_attr) {
    const DlopAttr& attr = attrs_[reference.index];
    if (expr.kind == Expr::Kind::Name && attr.type == DLOP_ATTR_INTS) {
      if (item >= attr.count)
        refuse("'{}' must have an item for each tensor of the list; it has {}", reference.name, attr.count);
      return as_size(attr.as.ints[item], reference.index);
    }
    if (expr.kind == Expr::Kind::Name) return as_size(attr.as.i, reference.index);
    if (expr.kind == Expr::Kind::Length) return attr.count;
  }
  const std::span items = list(reference, item);
  const int64_t count = std::ssize(items);
  switch (expr.kind) {
    case Expr::Kind::Name:
      return items[signature_->variables[reference.index].kind == Variable::Kind::Each ? item : 0];
    case Expr::Kind::Length:
      return count;
    case Expr::Kind::Item:
      if (expr.number < -count || expr.number >= count)
        refuse("'{}' has no item {}", reference.name, expr.number);
      return items[expr.number < 0 ? expr.number + count : expr.number];
    default: {
      const bool is_sum = expr.kind == Expr::Kind::Sum;
      DlopDim total = is_sum ? 0 : 1;
      for (const DlopDim dim : items)
        total = table_.combine(is_sum ? DLOP_DIM_ADD : DLOP_DIM_MULTIPLY, total, dim);
      return total;
    }
  }
}

void Bindings::check_attr_choices() const {
  for (size_t i = 0; i < signature_->attrs.size(); ++i) {
    const auto& choices = signature_->attrs[i].choices;
    if (!choices.empty() && attrs_[i].type != 0 &&
        std::ranges::find(choices, attrs_[i].as.string) == choices.end()) {
      refuse("attribute '{}' must be {:?}; got {}", attrs_[i].name, fmt::join(choices, " or "),
             describe(attrs_[i]));
    }
  }
  for (const TypeVariable& variable : signature_->type_variables) {
    if (variable.attr < 0 || attrs_[variable.attr].type == 0) continue;
    const DlopAttr& attr = attrs_[variable.attr];
    if (std::ranges::find(variable.allowed, attr.as.dtype) == variable.allowed.end()) {
      refuse("attribute '{}' must be {}; got {}", attr.name, describe(variable.allowed), describe(attr));
    }
  }
}

bool Bindings::holds(const Constraint& constraint) {
  if (!constraint.on_float) {
    const DlopDim left = evaluate(constraint.left);
    return table_.require(table_.combine(constraint.op, left, evaluate(constraint.right)));
  }
  for (const int side : {constraint.left, constraint.right}) {
    const Expr& expr = signature_->exprs[side];
    if (expr.kind == Expr::Kind::Name && !is_bound(expr.reference)) return true;
  }
  const auto value = [&](int index) {
    const Expr& expr = signature_->exprs[index];
    if (expr.kind == Expr::Kind::Name) return attrs_[expr.reference.index].as.f;
    return expr.real.value_or(static_cast<double>(expr.number));
  };
  const double left = value(constraint.left);
  const double right = value(constraint.right);
  switch (constraint.op) {
    case DLOP_DIM_EQUAL:
      return left == right;
    case DLOP_DIM_NOT_EQUAL:
      return left != right;
    case DLOP_DIM_LESS:
      return left < right;
    default:
      return left <= right;
  }
}

void Bindings::check_constraints() {
  for (const Constraint& constraint : signature_->constraints) {
    if (!holds(constraint)) {
      refuse("{} must hold; got {}", constraint.text, describe_names({constraint.left, constraint.right}));
    }
  }
}

void Bindings::collect_names(int index, std::vector<std::string>& names) const {
  const Expr& expr = signature_->exprs[index];
  if (expr.kind == Expr::Kind::Binary) {
    collect_names(expr.left, names);
    collect_names(expr.right, names);
    return;
  }
  const Reference& reference = expr.reference;
  if (expr.kind == Expr::Kind::Number || !is_bound(reference)) return;
  std::string text;
  if (reference.is_attr) {
    const bool known = (symbolic_ >> reference.index & 1) == 0;
    text = fmt::format("'{}' = {}", reference.name, known ? describe(attrs_[reference.index]) : "?");
  } else {
    const Binding& binding = variables_[reference.index];
    std::vector<std::string> dims;
    std::ranges::transform(binding.dims | std::views::take(DLOP_MAX_RANK), std::back_inserter(dims),
                           describe_dim);
    const bool alone = signature_->variables[reference.index].kind == Variable::Kind::Size;
    text = fmt::format("{} = {} from '{}'", reference.name,
                       alone ? dims[0] : fmt::format("[{}]", fmt::join(dims, ", ")),
                       spec_at(signature_->inputs, binding.input, num_inputs_).name);
  }
  if (std::ranges::find(names, text) == names.end()) names.push_back(text);
}

std::string Bindings::describe_names(std::initializer_list<int> exprs) const {
  std::vector<std::string> names;
  for (const int expr : exprs) collect_names(expr, names);
  return names.empty() ? "numbers alone" : fmt::to_string(fmt::join(names, ", "));
}

}  // namespace dlop::impl

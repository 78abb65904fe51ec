#include "registry/bindings.h"

#include <fmt/ranges.h>

#include "base/error.h"
#include "base/layout.h"

namespace dlop::impl {
namespace {

// An attribute can hold any 64 bits, some of which would read as a symbol.
DlopDim as_size(int64_t value, const char* attr) {
  if (value > kMaxExtent || value < -kMaxExtent) {
    refuse("attribute '{}' is used as a size, so must be within 2^62 of zero; got {}", attr, value);
  }
  return value;
}

}  // namespace

void Bindings::reset(const Signature& signature, const DlopAttr* attrs, int32_t num_symbols) {
  signature_ = &signature;
  attrs_ = attrs;
  table_.reset(num_symbols);
  if (variables_.size() < signature.variables.size()) variables_.resize(signature.variables.size());
  for (Binding& binding : variables_) {
    binding.input = -1;
    binding.dims.clear();
  }
}

std::span<const DlopDim> Bindings::list(const Reference& reference) const {
  if (!reference.is_attr) return variables_[reference.index].dims;
  const DlopAttr& attr = attrs_[reference.index];
  const std::span items(attr.as.ints, attr.count);
  for (const int64_t item : items) as_size(item, attr.name);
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
    if (expr.kind == Expr::Kind::Name) return as_size(attr.as.i, attr.name);
    if (expr.kind == Expr::Kind::Length) return attr.count;
  }
  const std::span items = list(reference);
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
    if (!choices.empty() && std::ranges::find(choices, attrs_[i].as.string) == choices.end()) {
      refuse("attribute '{}' must be {:?}; got {}", attrs_[i].name, fmt::join(choices, " or "),
             describe(attrs_[i]));
    }
  }
  for (const TypeVariable& variable : signature_->type_variables) {
    if (variable.attr < 0) continue;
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
    text = fmt::format("'{}' = {}", reference.name, describe(attrs_[reference.index]));
  } else {
    const Binding& binding = variables_[reference.index];
    std::vector<std::string> dims;
    std::ranges::transform(binding.dims, std::back_inserter(dims), describe_dim);
    const bool alone = signature_->variables[reference.index].kind == Variable::Kind::Size;
    text = fmt::format("{} = {} from '{}'", reference.name,
                       alone ? dims[0] : fmt::format("[{}]", fmt::join(dims, ", ")),
                       spec_at(signature_->inputs, binding.input).name);
  }
  if (std::ranges::find(names, text) == names.end()) names.push_back(text);
}

std::string Bindings::describe_names(std::initializer_list<int> exprs) const {
  std::vector<std::string> names;
  for (const int expr : exprs) collect_names(expr, names);
  return names.empty() ? "numbers alone" : fmt::to_string(fmt::join(names, ", "));
}

}  // namespace dlop::impl

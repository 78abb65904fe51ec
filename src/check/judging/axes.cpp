// An axis must mean the same whether it is counted from the front or from the end.
#include "check/base/text.h"
#include "check/base/worker.h"
#include "check/judging/probes.h"

namespace dlop::impl::check {
namespace {

// As `@` has it, or else by its name if it is meant to be negative too. 0 for any other attribute.
int64_t rank_for_axis(const Case& test, int attr) {
  const Signature& signature = test.signature();
  for (size_t i = 0; i < test.inputs.size(); ++i) {
    for (const DimSpec& dim : spec_at(signature.inputs, i, test.inputs.size()).dims) {
      const Expr* axis = dim.axis >= 0 ? &signature.exprs[dim.axis] : nullptr;
      if (test.inputs[i] && axis != nullptr && axis->kind == Expr::Kind::Name &&
          axis->reference.index == attr)
        return std::ssize(test.inputs[i]->shape);
    }
  }
  const AttrSpec& spec = signature.attrs[attr];
  const Dims usual = spec.default_value ? Attr::from(spec.default_value->get()).ints : Dims{};
  const bool is_bounded = std::ranges::any_of(signature.exprs, [&](const Expr& expr) {
    return expr.reference.is_attr && expr.reference.index == attr;
  });
  const bool is_axis = spec.name == "axis" || spec.name == "axes";
  const bool from_end = std::ranges::any_of(usual, [](int64_t value) { return value < 0; });
  if (!((is_axis || spec.name == "dim" || spec.name == "dims") && (from_end || (is_axis && is_bounded))))
    return 0;
  return !test.inputs.empty() && test.inputs[0] ? std::ssize(test.inputs[0]->shape) : 0;
}

}  // namespace

void probe_axes(const Baseline& test) {
  for (int attr = 0; attr < std::ssize(test.call.attrs); ++attr) {
    const int64_t rank = rank_for_axis(test, attr);
    Case twin = test;
    Dims& axes = twin.call.attrs[attr].ints;
    if (axes.empty() || std::ranges::any_of(axes, [&](int64_t axis) { return axis < -rank || axis >= rank; }))
      continue;
    for (int64_t& axis : axes) axis += axis < 0 ? rank : -rank;
    if (!test.checked->takes(twin.call)) continue;
    // An op that adds a dimension counts from another end.
    const auto same_shape = [](auto& a, auto& b) { return !a || a->dims == b->dims; };
    if (!std::ranges::equal(test.checked->facts_of(twin.call).outputs, test.outputs, same_shape)) continue;
    if (!test.outputs.empty() && test.outputs[0] && std::ssize(test.outputs[0]->dims) > rank) continue;
    const std::string other = text("{} = {}", test.signature().attrs[attr].name,
                                   axes.size() == 1 ? text("{}", axes[0]) : bracketed(axes));
    const Oracle oracle = [&](const Tensors& inputs) {
      const Circumstance instead("with " + other);
      return run_on(twin, inputs);
    };
    if (const auto differs = disagreement(test, test.results, oracle))
      found(Kind::AxisMismatch, differs->words(other));
  }
}

}  // namespace dlop::impl::check

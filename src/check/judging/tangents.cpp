// Compares a tangent op with finite differences. With one scalar of one input moving, the results' tangents
// give the slope of the same loss that a backward is checked on.
#include <map>

#include "check/base/text.h"
#include "check/base/worker.h"
#include "check/calls/values.h"
#include "check/judging/differences.h"
#include "check/judging/probes.h"

namespace dlop::impl::check {
namespace {

constexpr double kSpeed = -0.5;  // not 1, which would hide a tangent that is squared or left out

struct Slope {
  double value = 0;
  double size = 0;  // of its terms, by which it rounds
  double squares = 0;

  void add(double term) {
    value += term;
    size += std::abs(term);
    squares += term * term;
  }
};

bool broadcasts(const Dims& shape, const Dims& whole) {
  return shape.size() <= whole.size() &&
         std::equal(shape.rbegin(), shape.rend(), whole.rbegin(),
                    [](int64_t own, int64_t other) { return own == other || own == 1; });
}

// It lasts as long as the process, as the runners that refer to it do.
const CheckedOp& tangent_op_of(const Op& op) {
  static auto& known = *new std::map<const Op*, CheckedOp>;
  return known.try_emplace(&op, *derivative_form(op, rules::Direction::Tangent)).first->second;
}

// The tangent op at one call.
class TangentRun {
 public:
  TangentRun(Case test, Tensors results, const Tensors& gradients)
      : test_(std::move(test)),
        results_(std::move(results)),
        gradients_(gradients),
        wiring_(test_.wiring(rules::Direction::Tangent)) {}

  bool moves(size_t input) const {
    const auto& tensor = test_.inputs[input];
    return tensor && is_float(tensor->dtype) && wiring_.obstacle(static_cast<int>(input)).empty();
  }

  double slope_in(size_t input, int64_t at) const {
    Tensors tangents(test_.inputs.size());
    tangents[input].emplace(*test_.inputs[input]).clear();
    tangents[input]->set(at, kSpeed);
    return slope_along(tangents).value / kSpeed;
  }

  // `tangents` has an entry for each input.
  Slope slope_along(const Tensors& tangents) const {
    const Tensors given = run(case_for(tangents));
    Slope slope;
    for (size_t i = 0; i < wiring_.targets().size(); ++i) {
      const int result = wiring_.targets()[i].position;
      if (!given[i] || !gradients_[result]) continue;
      const Tensor& value = *results_[result];
      if (given[i]->dtype != value.dtype || !broadcasts(given[i]->shape, value.shape)) {
        found(Kind::WrongTangent, text("'{}' must be {}{}, as '{}' is; got {}{}", given[i]->name,
                                       describe(value.dtype), bracketed(value.shape), value.name,
                                       describe(given[i]->dtype), bracketed(given[i]->shape)));
      }
      const Tensor gradient = widened(*gradients_[result]);
      const Tensor tangent = widened(*given[i]);
      for (int64_t at = 0; at < gradient.size(); ++at) {
        if (gradient.get(at) == 0) continue;
        slope.add(gradient.get(at) * tangent.get(broadcast_from(tangent.shape, value.shape, at)));
      }
    }
    return slope;
  }

 private:
  Case case_for(const Tensors& tangents) const try {
    Tensors inputs;
    for (const auto& [role, position, param, optional] : wiring_.sources()) {
      const bool is_tangent = role == DLOP_WIRE_INPUT_TANGENT;
      auto& input = inputs.emplace_back((is_tangent                ? tangents
                                         : role == DLOP_WIRE_INPUT ? test_.inputs
                                                                   : results_)[position]);
      if (is_tangent && !input && !optional && test_.inputs[position])
        input.emplace(*test_.inputs[position]).clear();
    }
    Case made = test_.derived(tangent_op_of(test_.checked->op), wiring_, std::move(inputs));
    if (made.outputs.size() != wiring_.targets().size()) {
      found(Kind::WrongTangent, text("{} must give {} tangents; got {}", made.checked->op.name,
                                     wiring_.targets().size(), made.outputs.size()));
    }
    return made;
  } catch (const std::runtime_error& error) {
    throw Refusal{finding(Kind::Failure, text("its tangent op refuses the call: {}", error.what()))};
  }

  const Case test_;
  const Tensors results_;
  const Tensors& gradients_;
  const rules::Wiring wiring_;
};

// A kernel may be right for each input, and yet drop one tangent when it is given another.
void try_together(const Case& test, const TangentRun& tangent, const Tensors& results) {
  Random random(test.seed, 6);
  Tensors all(test.inputs.size());
  Slope sum;
  for (size_t input = 0; input < all.size(); ++input) {
    if (!tangent.moves(input)) continue;
    fill(all[input].emplace(*test.inputs[input]), {}, ValueStyle::Smooth, random);
    Tensors one(all.size());
    one[input] = all[input];
    const Slope own = tangent.slope_along(one);
    sum = {sum.value + own.value, sum.size + own.size};
  }
  if (std::ranges::count_if(all, [](auto& each) { return each.has_value(); }) < 2) return;
  const double whole = tangent.slope_along(all).value;
  if (std::abs(whole - sum.value) > rounding(test.inputs, results).relative * (sum.size + 1)) {
    found(Kind::WrongTangent,
          text("{} gives {:.6g} with all its inputs moving, and a sum of {:.6g} with one at a time",
               test.checked->op.tangent->name, whole, sum.value));
  }
}

// Finite differences see a few elements. The backward gives the same slope from all of them.
void try_against_backward(const Case& test, Differences& differences) {
  const Op& op = test.checked->op;
  if (op.backward == nullptr || test.checked->waives(Kind::WrongGradient)) return;
  const rules::Wiring wiring = test.wiring(rules::Direction::Backward);
  Tensors gradients = differences.gradients();
  for (int i = 0; i < std::ssize(gradients); ++i) {
    const bool saved = i < std::ssize(test.outputs) &&
                       spec_at(test.signature().outputs, i, test.outputs.size()).has(DLOP_PARAM_SAVED);
    if (saved || wiring.fate(i) != rules::Wiring::Fate::Taken) gradients[i].reset();
  }
  if (std::ranges::none_of(gradients, &std::optional<Tensor>::has_value)) return;
  const TangentRun tangent(test, differences.results(), gradients);
  const Tensors computed = differences.runner().run_backward(test, differences.results(), gradients);
  Random random(test.seed, 10);
  for (size_t input = 0; input < computed.size(); ++input) {
    if (!computed[input] || !tangent.moves(input)) continue;
    Tensors tangents(test.inputs.size());
    fill(tangents[input].emplace(*test.inputs[input]), {1, 2}, ValueStyle::Smooth, random);
    const std::vector<double> speeds = values_of(*tangents[input]);
    const std::vector<double> slopes = values_of(*computed[input]);
    Slope backward;
    for (size_t at = 0; at < speeds.size(); ++at) backward.add(speeds[at] * slopes[at]);
    const Slope forward = tangent.slope_along(tangents);
    const double size = 4 * std::sqrt(forward.squares + backward.squares) + std::abs(backward.value) +
                        largest_in(values_of(*test.inputs[input])) + 1;
    if (std::abs(forward.value - backward.value) >
        rounding(test.inputs, differences.results()).relative * size / 4) {
      found(Kind::WrongTangent,
            text("{} gives the slope {:.6g} with all of '{}' moving, where {} gives {:.6g}", op.tangent->name,
                 forward.value, test.inputs[input]->name, op.backward->name, backward.value));
    }
  }
}

}  // namespace

std::optional<int64_t> probe_tangent(const Case& test) {
  Differences differences(test, rules::Direction::Tangent);
  if (!differences.is_measurable()) return {};
  const TangentRun tangent(test, differences.results(), differences.gradients());
  int64_t measured = 0;
  for (size_t input = 0; input < test.inputs.size(); ++input) {
    if (!tangent.moves(input)) continue;
    Claims claims{Kind::WrongTangent, test.checked->op.tangent->name, differences.elements_of(input)};
    for (const int64_t at : claims.elements) {
      const double slope = claims.slopes.emplace_back(tangent.slope_in(input, at));
      if (std::isfinite(slope)) claims.largest = std::max(claims.largest, std::abs(slope));
    }
    claims.in_f32 = [&](int64_t at) {
      const Case wide = test.with(in_f32(test.inputs));
      return TangentRun(wide, wide.as_wired(run(wide)), differences.gradients()).slope_in(input, at);
    };
    measured += differences.judge(input, claims);
  }
  try_together(test, tangent, differences.results());
  try_against_backward(test, differences);
  return measured;
}

}  // namespace dlop::impl::check

#include "check/judging/differences.h"

#include <numeric>

#include "check/base/text.h"
#include "check/base/worker.h"
#include "check/calls/values.h"
#include "check/judging/probes.h"

namespace dlop::impl::check {
namespace {

constexpr int64_t kMostElements = 12;  // of each input

}  // namespace

Differences::Precision Differences::precision_for(double epsilon) {
  if (epsilon < 1e-10) return {0x1p-10, 1.0 / 8, 1e-4, {1, 0.37, 7.3, 0.11}};
  if (epsilon < 1e-5) return {0x1p-6, 1.0 / 4, 2e-3, {1, 0.37, 2.3, 0.11}};
  return {0x1p-2, 1.0 / 2, 8 * epsilon, {1, 0.71, 1.37, 0.53}};
}

Tensors in_f32(Tensors tensors) { return converted(converted(std::move(tensors), kF16, kF32), kBf16, kF32); }

void probe_far(const Case& test, std::optional<int64_t> (*probe)(const Case&)) {
  // The steps that 16 bits need are too long out there. Such a backward is held to its wider dtypes instead.
  if (!test.source || test.is_narrow()) return;
  const Signature& source = test.source->signature();
  for (const Extreme& each : {Extreme{4}, {1, -6}, {1, 6}, {12}, {1, -24}, {1, 24}, {32}}) {
    for (const int param : float_params(source)) {
      const Extreme extreme{each.scale, each.offset, param};
      const Circumstance there(extreme.words(source));
      try {
        if (const std::optional<Baseline> far = try_at(test, extreme)) probe(*far);
      } catch (const Finding& fault) {
        if (fault.kind != Kind::Failure) throw;
      }
    }
  }
}

Differences::Differences(const Case& test, rules::Direction direction)
    : test_(test), results_(test.as_wired(runner_.run(test))) {
  for (const Tensors* tensors : {&test.inputs, &results_}) {
    for (const auto& tensor : *tensors) {
      if (!tensor) continue;
      epsilon_ = std::max(epsilon_, epsilon(tensor->dtype));
      const double largest =
          tensors == &test.inputs && is_inexact(tensor->dtype) ? largest_in(values_of(*tensor)) : 0;
      if (largest > 4) reach_ = std::clamp(largest, reach_, 64.0);
    }
  }
  all_finite_ = all_finite(test.inputs) && all_finite(results_);
  precision_ = precision_for(epsilon_);
  choose_gradients(direction);
}

void Differences::choose_gradients(rules::Direction direction) {
  const rules::Wiring wiring = test_.wiring(direction);
  const int outputs = static_cast<int>(test_.outputs.size());
  Random random(test_.seed, 3);
  gradients_.resize(results_.size());
  for (int i = 0; i < std::ssize(gradients_); ++i) {
    const bool taken = wiring.fate(i) == rules::Wiring::Fate::Taken;
    const bool saved = i < outputs && spec_at(test_.signature().outputs, i, outputs).has(DLOP_PARAM_SAVED);
    if (!taken || !results_[i] || !is_float(results_[i]->dtype)) continue;
    // Only a Hessian needs the tangent of a saved output, but it needs it right.
    if (saved && direction == rules::Direction::Backward) continue;
    if (!weights_.empty() && results_[i]->format == DLOP_FORMAT_DENSE && random.one_in(4)) continue;
    Tensor& gradient = gradients_[i].emplace(*results_[i]);
    gradient.name = "grad_" + gradient.name;
    // A long sum of gradients of either sign is too small to show the terms that it lacks.
    const bool of_one_sign = gradient.size() > 256 && test_.seed % 2 == 1;
    fill(gradient, of_one_sign ? Range{0, 2} : Range{.excluded = {0}}, ValueStyle::Smooth, random);
    for (int64_t at = 0; at < gradient.size(); ++at) {
      if (!std::isfinite(results_[i]->get(at))) gradient.set(at, 0);
    }
    weights_.push_back({static_cast<size_t>(i), values_of(gradient), values_of(*results_[i])});
  }
}

// The slope from the element to its value plus `step`, with the doubt that rounding leaves.
std::optional<Differences::Estimate> Differences::one_side(size_t input, int64_t at, double step) {
  Tensor& tensor = *test_.inputs[input];
  const double origin = tensor.get(at);
  tensor.set(at, origin + step);
  const double moved = tensor.get(at);
  std::optional<Tensors> results;
  try {
    if (moved != origin && keeps_to_domain(input, at)) results = test_.as_wired(runner_.run(test_));
  } catch (const Refusal&) {
    results.reset();
  }
  tensor.set(at, origin);
  if (!results) return {};

  double change = 0;
  double rounded = 1;
  for (const Weight& weight : weights_) {
    const std::vector<double> values = values_of(*(*results)[weight.result]);
    if (values.size() != weight.values.size()) return {};
    // An element that looks unchanged may have had its change rounded away.
    double hidden = 0;
    // Of those that change, each rounds on its own, and all by what they share, such as a row's sum.
    double each = 0;
    double squares = 0;
    double shared = 0;
    for (size_t i = 0; i < values.size(); ++i) {
      const double gradient = weight.gradients[i];
      if (gradient == 0) continue;
      const double before = weight.values[i];
      const double size = std::abs(gradient) * std::max(std::abs(before), 1.0);
      change += gradient * (values[i] - before);
      (values[i] != before ? squares : hidden) += size * size;
      if (values[i] == before) continue;
      each += size;
      shared += gradient * before;
    }
    rounded += std::sqrt(hidden) + std::min(each, 4 * std::sqrt(squares) + std::abs(shared));
  }
  if (!std::isfinite(change)) return {};
  return Estimate{change / (moved - origin), epsilon_ * rounded / std::abs(moved - origin)};
}

bool Differences::keeps_to_domain(size_t input, int64_t at) const {
  const Tensor& tensor = *test_.inputs[input];
  const Range& range = test_.ranges[input];
  if (!range.sorted || tensor.shape.empty()) return range.holds(tensor.get(at));
  const int64_t length = tensor.stored_shape().back();
  return range.holds(tensor.get(at)) && (at % length == 0 || tensor.get(at - 1) < tensor.get(at)) &&
         ((at + 1) % length == 0 || tensor.get(at) < tensor.get(at + 1));
}

std::optional<Differences::Estimate> Differences::estimate(size_t input, int64_t at, double scale) {
  const auto [low, high] = usual_span(test_.ranges[input]);
  const double unit =
      std::max(std::abs(test_.inputs[input]->get(at)) / (epsilon_ < epsilon(kF16) ? 32 : 2), 1.0);
  const double step = precision_.step * scale * std::min(unit, (high - low) / 2);
  std::array<Estimate, 4> sides{};
  for (size_t i = 0; i < sides.size(); ++i) {
    const auto side = one_side(input, at, (i % 2 == 0 ? step : -step) * (i < 2 ? 1 : precision_.shrink));
    if (!side) return {};
    sides[i] = *side;
  }
  const double coarse = (sides[0].slope + sides[1].slope) / 2;
  const double fine = (sides[2].slope + sides[3].slope) / 2;
  const double gap = sides[2].slope - sides[3].slope;
  // Near a pole, the truth may lie far outside the spread.
  if (std::max(2 * std::abs(coarse - fine), std::abs(gap)) > std::max(std::abs(fine), 1.0) / 2) return {};
  // A smooth bend parts the sides in proportion to the step, and does not move their mean. A kink does.
  const double kink = (gap - precision_.shrink * (sides[0].slope - sides[1].slope)) / (1 - precision_.shrink);
  const double spread =
      std::max(2 * std::abs(coarse - fine), std::abs(epsilon_ < epsilon(kF16) ? kink : gap));
  return Estimate{fine,
                  spread + std::max(sides[2].doubt, sides[3].doubt) + precision_.relative * std::abs(fine)};
}

// The steps that 16 bits need can be longer than a function's own features. The same op in f32, which has
// had its own check, knows better.
bool Differences::agrees_in_f32(const Claims& claims, int64_t at, double claimed) const try {
  if (epsilon_ < epsilon(kF16)) return false;
  const double better = claims.in_f32(at);
  const bool overflows = std::isinf(claimed) && std::abs(better) > 65504;
  return overflows || !std::isfinite(better) ||
         std::abs(claimed - better) <= std::abs(better) / 8 + 8 * epsilon_;
} catch (const Refusal&) {
  return false;
} catch (const std::runtime_error&) {
  return false;  // its signature has no such call
}

Dims Differences::elements_of(size_t input) const {
  // The ends are where loops go wrong.
  Dims elements(test_.inputs[input]->size());
  std::iota(elements.begin(), elements.end(), 0);
  if (std::ssize(elements) > kMostElements) {
    std::span middle(elements.begin() + 1, elements.end() - 1);
    Random(test_.seed, 4).shuffle(middle);
    elements.erase(elements.begin() + kMostElements - 1, elements.end() - 1);
  }
  return elements;
}

int64_t Differences::judge(size_t input, const Claims& claims) {
  // Products of large inputs can round a step away, though no result is large.
  const double hidden = epsilon_ < epsilon(kF16) ? epsilon_ * reach_ * reach_ / precision_.step / 4 : 0;
  const double slack = precision_.relative * std::clamp(claims.largest, 0.1, 10.0) / 4 + hidden;
  int64_t measured = 0;
  for (size_t i = 0; i < claims.elements.size(); ++i) {
    const int64_t at = claims.elements[i];
    const double claimed = claims.slopes[i];
    if (!std::isfinite(claimed) && !all_finite_) continue;
    std::optional<Estimate> first;
    const bool wrong = std::ranges::all_of(precision_.scales, [&](double scale) {
      const std::optional<Estimate> made = estimate(input, at, scale);
      if (!first) first = made;
      // A slope can overflow before its function does.
      if (made && !std::isfinite(claimed) && std::abs(made->slope) > 1e18) return false;
      if (!made || std::abs(made->slope - first->slope) > made->doubt + first->doubt) return false;
      return !(std::abs(claimed - made->slope) <= made->doubt + slack);
    });
    measured += first.has_value();
    if (!wrong || agrees_in_f32(claims, at, claimed)) continue;
    const Tensor& tensor = *test_.inputs[input];
    found(claims.kind,
          text("{} gives {:.6g} for {} = {:.6g}, where finite differences give {:.6g} +- {:.1g}", claims.op,
               claimed, tensor.scalar_name(at), tensor.get(at), first->slope, first->doubt));
  }
  return measured;
}

}  // namespace dlop::impl::check

// Compares a backward with finite differences of the loss: the sum of each output times a random gradient.
//
// A difference is no oracle. Across a kink, at a sharp bend or in a narrow type it is wrong itself, but then
// its two sides, or two step sizes, disagree. So each estimate carries its own doubt, and a gradient is wrong
// only if it lies outside that doubt at every one of several steps.
#include <numeric>

#include "check/base/text.h"
#include "check/base/worker.h"
#include "check/calls/values.h"
#include "check/judging/probes.h"
#include "rules/wiring.h"

namespace dlop::impl::check {
namespace {

constexpr int64_t kMostElements = 12;  // of each input

struct Precision {
  double step;    // the longer of the two
  double shrink;  // the shorter one, as a part of that
  double relative;
  std::array<double, 4> scales;  // of both steps, for each estimate
};

Precision precision_for(double epsilon) {
  if (epsilon < 1e-10) return {0x1p-10, 1.0 / 8, 1e-4, {1, 0.37, 7.3, 0.11}};
  if (epsilon < 1e-5) return {0x1p-6, 1.0 / 4, 2e-3, {1, 0.37, 2.3, 0.11}};
  return {0x1p-2, 1.0 / 2, 8 * epsilon, {1, 0.71, 1.37, 0.53}};
}

struct Estimate {
  double slope;
  double doubt;
};

Tensors in_f32(Tensors tensors) {
  for (auto& tensor : tensors) {
    if (!tensor || !is_float(tensor->dtype) || tensor->dtype.bits != 16) continue;
    const Tensor narrow = *tensor;
    tensor->dtype = kF32;
    tensor->clear();
    for (int64_t at = 0; at < narrow.size(); ++at) tensor->set(at, narrow.get(at));
  }
  return tensors;
}

class GradientCheck {
 public:
  explicit GradientCheck(const Case& test) : test_(test), results_(runner_.run(test)) {
    for (const Tensors* tensors : {&test.inputs, &results_}) {
      for (const auto& tensor : *tensors) {
        if (!tensor) continue;
        epsilon_ = std::max(epsilon_, epsilon(tensor->dtype));
        for (int64_t at = 0; at < tensor->size(); ++at) all_finite_ &= std::isfinite(tensor->get(at));
      }
    }
    precision_ = precision_for(epsilon_);
    choose_gradients();
  }

  std::optional<int64_t> check() {
    if (weights_.empty() || epsilon_ > epsilon(kBf16)) return {};
    const Tensors computed = runner_.run_backward(test_, results_, gradients_);
    int64_t measured = 0;
    for (size_t input = 0; input < computed.size(); ++input) {
      if (computed[input]) measured += check_input(input, widened(*computed[input]));
    }
    return measured;
  }

 private:
  // What an output adds to the loss. Both tensors are dense.
  struct Weight {
    size_t output;
    Tensor gradient;
    Tensor value;
  };

  void choose_gradients() {
    const rules::Wiring wiring(test_.checked->op, static_cast<int>(test_.inputs.size()),
                               static_cast<int>(test_.outputs.size()));
    const auto& specs = test_.signature().outputs;
    Random random(test_.seed, 3);
    gradients_.resize(test_.outputs.size());
    for (int i = 0; i < std::ssize(gradients_); ++i) {
      const TensorSpec& spec = spec_at(specs, i, test_.outputs.size());
      const bool taken = wiring.fate(i) == rules::Wiring::Fate::Taken;
      if (!taken || !results_[i] || !is_float(results_[i]->dtype) || spec.has(DLOP_PARAM_SAVED)) continue;
      if (!weights_.empty() && spec.format == DLOP_FORMAT_DENSE && random.one_in(4)) continue;
      Tensor& gradient = gradients_[i].emplace(*results_[i]);
      gradient.name = "grad_" + gradient.name;
      fill(gradient, {.excluded = {0}}, ValueStyle::Smooth, random);
      for (int64_t at = 0; at < gradient.size(); ++at) {
        if (!std::isfinite(results_[i]->get(at))) gradient.set(at, 0);
      }
      weights_.push_back({static_cast<size_t>(i), widened(gradient), widened(*results_[i])});
    }
  }

  // The slope from the element to its value plus `step`, with the doubt that rounding leaves.
  std::optional<Estimate> one_side(size_t input, int64_t at, double step) {
    Tensor& tensor = *test_.inputs[input];
    const double origin = tensor.get(at);
    tensor.set(at, origin + step);
    const double moved = tensor.get(at);
    std::optional<Tensors> results;
    try {
      if (moved != origin && keeps_to_domain(input, at)) results = runner_.run(test_);
    } catch (const Refusal&) {
      results.reset();
    }
    tensor.set(at, origin);
    if (!results) return {};

    double change = 0;
    double rounded = 1;
    for (const Weight& weight : weights_) {
      const Tensor value = widened(*(*results)[weight.output]);
      if (value.shape != weight.value.shape) return {};
      // An element that looks unchanged may have had its change rounded away.
      double hidden = 0;
      for (int64_t i = 0; i < value.size(); ++i) {
        const double gradient = weight.gradient.get(i);
        if (gradient == 0) continue;
        const double before = weight.value.get(i);
        const double size = std::abs(gradient) * std::max(std::abs(before), 1.0);
        change += gradient * (value.get(i) - before);
        value.get(i) != before ? rounded += size : hidden += size * size;
      }
      rounded += std::sqrt(hidden);
    }
    if (!std::isfinite(change)) return {};
    return Estimate{change / (moved - origin), epsilon_ * rounded / std::abs(moved - origin)};
  }

  bool keeps_to_domain(size_t input, int64_t at) const {
    const Tensor& tensor = *test_.inputs[input];
    const Range& range = test_.ranges[input];
    if (!range.sorted || tensor.shape.empty()) return range.holds(tensor.get(at));
    const int64_t length = tensor.stored_shape().back();
    return range.holds(tensor.get(at)) && (at % length == 0 || tensor.get(at - 1) < tensor.get(at)) &&
           ((at + 1) % length == 0 || tensor.get(at) < tensor.get(at + 1));
  }

  std::optional<Estimate> estimate(size_t input, int64_t at, double scale) {
    const auto [low, high] = usual_span(test_.ranges[input]);
    const double unit = std::max(std::abs(test_.inputs[input]->get(at)) / 2, 1.0);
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
    const double kink =
        (gap - precision_.shrink * (sides[0].slope - sides[1].slope)) / (1 - precision_.shrink);
    const double spread =
        std::max(2 * std::abs(coarse - fine), std::abs(epsilon_ < epsilon(kF16) ? kink : gap));
    return Estimate{fine,
                    spread + std::max(sides[2].doubt, sides[3].doubt) + precision_.relative * std::abs(fine)};
  }

  // The steps that 16 bits need can be longer than a function's own features. The backward in f32, which has
  // had its own check, knows better.
  bool agrees_in_f32(size_t input, int64_t position, double claimed) try {
    if (epsilon_ < epsilon(kF16)) return false;
    const Case wide = test_.with(in_f32(test_.inputs));
    Runner runner;
    const Tensors computed = runner.run_backward(wide, runner.run(wide), in_f32(gradients_));
    const double better = widened(*computed[input]).get(position);
    const bool overflows = std::isinf(claimed) && std::abs(better) > 65504;
    return overflows || !std::isfinite(better) ||
           std::abs(claimed - better) <= std::abs(better) / 8 + 8 * epsilon_;
  } catch (const Refusal&) {
    return false;
  } catch (const std::runtime_error&) {
    return false;  // its signature has no such call
  }

  int64_t check_input(size_t input, const Tensor& computed) {
    const Dims positions = test_.inputs[input]->dense_positions();
    // The ends are where loops go wrong.
    Dims elements(positions.size());
    std::iota(elements.begin(), elements.end(), 0);
    if (std::ssize(elements) > kMostElements) {
      std::span middle(elements.begin() + 1, elements.end() - 1);
      Random(test_.seed, 4).shuffle(middle);
      elements.erase(elements.begin() + kMostElements - 1, elements.end() - 1);
    }
    double largest = 0;
    for (int64_t at = 0; at < computed.size(); ++at) {
      if (std::isfinite(computed.get(at))) largest = std::max(largest, std::abs(computed.get(at)));
    }
    const double slack = precision_.relative * std::clamp(largest, 0.1, 10.0) / 4;

    int64_t measured = 0;
    for (const int64_t at : elements) {
      const double claimed = computed.get(positions[at]);
      if (!std::isfinite(claimed) && !all_finite_) continue;
      std::optional<Estimate> first;
      const bool wrong = std::ranges::all_of(precision_.scales, [&](double scale) {
        const std::optional<Estimate> made = estimate(input, at, scale);
        if (!first) first = made;
        if (!made || std::abs(made->slope - first->slope) > made->doubt + first->doubt) return false;
        return !(std::abs(claimed - made->slope) <= made->doubt + slack);
      });
      measured += first.has_value();
      if (!wrong || agrees_in_f32(input, positions[at], claimed)) continue;
      const Tensor& tensor = *test_.inputs[input];
      found(Kind::WrongGradient,
            text("{} gives {:.6g} for {} = {:.6g}, where finite differences give {:.6g} +- {:.1g}",
                 test_.checked->op.backward->name, claimed, tensor.scalar_name(at), tensor.get(at),
                 first->slope, first->doubt));
    }
    return measured;
  }

  Case test_;
  Runner runner_;
  const Tensors results_;
  Tensors gradients_;
  std::vector<Weight> weights_;
  double epsilon_ = 0;  // of the narrowest float in the call
  Precision precision_{};
  bool all_finite_ = true;
};

}  // namespace

std::optional<int64_t> probe_gradient(const Case& test) { return GradientCheck(test).check(); }

}  // namespace dlop::impl::check

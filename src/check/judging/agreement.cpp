#include "check/judging/agreement.h"

#include <cstring>
#include <utility>

#include "check/base/text.h"
#include "check/calls/random.h"
#include "check/running/runner.h"
#include "rules/layout.h"

namespace dlop::impl::check {
namespace {

constexpr int kMostMoves = 32;  // each second one is the opposite of the one before
constexpr int kFarMoves = 16;

// A scalar that is outside the tolerance so far.
struct Suspect {
  size_t result;
  int64_t at;
  Disagreement how;
  double doubt = 0;  // the most that moving the inputs has moved it
  bool errs_high = false;
  bool errs_low = false;
  bool has_fallen = false;  // the last move left it a small part of its size
  bool is_at_pole = false;  // two opposite moves did, so a rounding inside the op can make it any larger

  double error() const { return std::abs(how.got - how.expected); }
  bool is_excused() const {
    if (errs_high && errs_low) return true;
    if (is_at_pole && std::abs(how.got) > std::abs(how.expected)) return true;
    if (std::isfinite(how.got)) return !(error() > how.allowed + 2 * doubt);
    return !(doubt <= 2 * how.allowed);  // as beside a pole
  }
};

class Comparison {
 public:
  Comparison(const Case& test, const Tensors& got, const Oracle& oracle, const Margin& margin)
      : test_(test), got_(got), oracle_(oracle) {
    double narrowest = margin.finest;
    for (const Tensors* tensors : {&test.inputs, &got}) {
      for (const auto& tensor : *tensors) {
        if (tensor && tensor->dtype.bits > 8) narrowest = std::max(narrowest, epsilon(tensor->dtype));
      }
    }
    // A kernel may make a float of a position or an index, as a rotary embedding does, and sum many terms.
    double position = 0;
    double terms = 0;
    double largest = 1;
    for (const auto& input : test.inputs) {
      if (!input) continue;
      terms = std::max(terms, static_cast<double>(input->size()));
      for (const int64_t size : input->shape) position = std::max(position, static_cast<double>(size));
      double& most = is_inexact(input->dtype) ? largest : position;
      most = std::max(most, std::min(largest_in(values_of(*input)), 0x1p16));
    }
    const double inner = std::min(narrowest, epsilon(kF32));  // of the type that it computes in
    is_narrow_ = narrowest > inner;
    relative_ =
        std::max({(margin.steps + 4 * position) * inner, is_narrow_ ? 4 * narrowest : 0, margin.least});
    move_ = std::max((margin.steps / 8 + std::sqrt(terms)) * inner, is_narrow_ ? 2 * narrowest : 0);
    floor_ = 16 * inner * largest;
  }

  std::optional<Disagreement> run() {
    expected_ = oracle_(test_.inputs);
    for (size_t i = 0; expected_ && i < got_.size(); ++i) {
      if (got_[i] && (*expected_)[i]) add_suspects(i);
    }
    for (int move = 0; move < kMostMoves && !suspects_.empty(); ++move) weigh_conditioning(move);
    if (is_narrow_) excuse_outliers();
    const bool is_formula = rules::is_elementwise(test_.signature());
    for (int move = 4; move < kFarMoves && is_formula && !suspects_.empty(); ++move) weigh_noise(move);
    if (suspects_.empty()) return {};
    const auto badness = [&](const Suspect& each) {
      const double excess = each.error() / (each.how.allowed + 2 * each.doubt);
      return each.result != suspects_[0].result ? 0 : std::isnan(excess) ? INFINITY : excess;
    };
    Suspect worst = std::ranges::max(suspects_, {}, badness);
    worst.how.allowed += 2 * worst.doubt;
    const Tensor& tensor = *got_[worst.result];
    if (worst.how.where.empty())
      worst.how.where = (tensor.format == DLOP_FORMAT_DENSE ? tensor : widened(tensor)).scalar_name(worst.at);
    return worst.how;
  }

 private:
  void add_suspects(size_t result) {
    const Tensor& tensor = *got_[result];
    const Tensor& other = *(*expected_)[result];
    const std::vector<double> got = values_of(tensor);
    const std::vector<double> expected = values_of(other);
    if (got.size() != expected.size()) {
      const Disagreement sizes{text("the size of '{}'", tensor.name),
                               static_cast<double>(got.size()),
                               static_cast<double>(expected.size()),
                               0,
                               0,
                               kI64};
      return suspects_.push_back({result, -1, sizes});
    }
    const bool inexact = is_inexact(tensor.dtype);
    const double scale = largest_in(expected);
    // A few values may all be small by chance, beside what the kernel has rounded on its way to them.
    const double typical = std::max(scale, std::min(1.0, 4.0 / static_cast<double>(got.size())));
    const double relative = std::max(relative_, 2 * epsilon(tensor.dtype));
    const auto [low, high] = range_of(tensor.dtype);
    const bool by_bits = !inexact && tensor.dtype.bits == 64 && other.dtype == tensor.dtype;
    for (int64_t at = 0; at < std::ssize(got); ++at) {
      if (!(low <= expected[at] && expected[at] <= high)) continue;
      const double allowed = inexact ? relative * (std::abs(expected[at]) + typical) / 2 + floor_ : 0;
      if (by_bits ? std::memcmp(&tensor.bytes[at * 8], &other.bytes[at * 8], 8) == 0
                  : std::abs(got[at] - expected[at]) <= allowed)
        continue;
      // Doubles cannot tell such integers apart, so the least error must count.
      suspects_.push_back(
          {result, at, {"", got[at], expected[at], by_bits ? -0.5 : allowed, scale, tensor.dtype}});
    }
  }

  // Beyond this, a kernel may wrap around, saturate or overflow.
  static std::pair<double, double> range_of(DLDataType dtype) {
    if (is_inexact(dtype)) {
      const double most = dtype.bits == 8 || dtype == kF16 ? greatest(dtype) / 4 : std::sqrt(greatest(dtype));
      return {-most, most};
    }
    const double end = std::ldexp(1, dtype.bits - (dtype.code == kDLInt));
    return {dtype.code == kDLInt ? -end : 0, end - 1};
  }

  // The first two moves are all one way, as the rounding of an attribute is. The next two part the largest
  // values from the rest, as the rounding of a quantiser's scale does.
  Tensors moved(int move, double by) const {
    Random random(test_.seed, 20 + move / 2);
    // In a formula a zero is a case of its own, but among other values it is as often a tie.
    const bool has_ties = test_.made_up && !rules::is_elementwise(test_.signature());
    const bool chooses = std::ranges::any_of(got_, [](auto& y) { return y && !is_inexact(y->dtype); });
    Tensors inputs = test_.inputs;
    for (size_t i = 0; i < inputs.size(); ++i) {
      auto& tensor = inputs[i];
      if (!tensor || !is_inexact(tensor->dtype) || tensor->dtype.bits == 8) continue;
      const Range& range = test_.ranges[i];
      const double largest = largest_in(values_of(*tensor));
      const double nearly_zero = !has_ties || range.sorted || (largest == 0 && !chooses) ? 0
                                 : tensor->dtype == kF16                                 ? 0x1p-22
                                                                                         : 0x1p-100;
      tensor = converted(*tensor, widest_like(tensor->dtype));
      for (int64_t at = 0; at < tensor->size(); ++at) {
        const double value = tensor->get(at);
        double step = move < 2 || range.sorted ? 1
                      : move < 4               ? 1 - 2 * std::abs(value) / (largest + 1e-300)
                                               : random.real(-1, 1);
        if (move % 2 == 1) step = -step;
        const double other = value == 0 ? step * nearly_zero : value * (1 + step * by);
        if (range.holds(other)) tensor->set(at, other);
      }
    }
    return inputs;
  }

  // What 16 bits round on the way may tip a tie or a quantiser, now and then, where no move does.
  void excuse_outliers() {
    constexpr int64_t kRare = 200;
    std::vector<int64_t> counts(got_.size());
    for (const Suspect& suspect : suspects_) ++counts[suspect.result];
    std::erase_if(suspects_, [&](const Suspect& each) {
      return counts[each.result] * kRare < got_[each.result]->size();
    });
  }

  // Calls `visit(suspect, value)` with each suspect's value among `results`; NaN if the shapes differ.
  template <typename Visit>
  void for_each_suspect(const Tensors& results, Visit visit) {
    std::vector<double> values;
    size_t loaded = results.size();
    for (Suspect& suspect : suspects_) {
      const auto& tensor = results[suspect.result];
      if (std::exchange(loaded, suspect.result) != suspect.result)
        values = tensor ? values_of(*tensor) : std::vector<double>{};
      const bool alike = tensor && tensor->shape == (*expected_)[suspect.result]->shape;
      visit(suspect, !alike ? NAN : suspect.at < 0 ? suspect.how.expected : values[suspect.at]);
    }
  }

  void weigh_conditioning(int move) {
    const std::optional<Tensors> results = oracle_(moved(move, move_));
    if (!results) return;
    for_each_suspect(*results, [move](Suspect& suspect, double value) {
      const bool falls = value != 0 && 4 * std::abs(value) < std::abs(suspect.how.expected);
      suspect.is_at_pole |= std::exchange(suspect.has_fallen, falls) && falls && move % 2 == 1;
      const double change = std::abs(value - suspect.how.expected);
      suspect.doubt = std::isnan(change) ? INFINITY : std::max(suspect.doubt, change);
    });
    std::erase_if(suspects_, std::mem_fn(&Suspect::is_excused));
  }

  // A formula such as (exp(x) - 1) / x cancels near some point, and is then as often too high as too low.
  void weigh_noise(int move) {
    const Tensors inputs = in_dtypes_of(test_.inputs, moved(move, 0.25));
    const std::optional<Tensors> got = run_on(test_, inputs);
    const std::optional<Tensors> expected = oracle_(inputs);
    if (!got || !expected) return;
    std::vector<double> values;
    for_each_suspect(*got, [&](Suspect&, double value) { values.push_back(value); });
    for_each_suspect(*expected, [&, own = values.begin()](Suspect& suspect, double value) mutable {
      const double error = *own++ - value;
      suspect.errs_high |= error > suspect.error() / 16;
      suspect.errs_low |= error < -suspect.error() / 16;
    });
    std::erase_if(suspects_, std::mem_fn(&Suspect::is_excused));
  }

  const Case& test_;
  const Tensors& got_;
  const Oracle& oracle_;
  bool is_narrow_;
  double relative_;
  double move_;   // of an input, as a part of its size
  double floor_;  // what cancels in a result such as 1 + erf(-5)
  std::optional<Tensors> expected_;
  std::vector<Suspect> suspects_;
};

}  // namespace

std::string Disagreement::words(std::string_view other) const {
  const int digits = element_alignment(dtype) == 8 ? 17 : 9;
  return text("{} is {:.{}g}, where {} gives {:.{}g}{}", where, got, digits, other, expected, digits,
              is_inexact(dtype) ? text(" +- {:.1g}", allowed) : "");
}

std::optional<Disagreement> disagreement(const Case& test, const Tensors& got, const Oracle& oracle,
                                         const Margin& margin) {
  return Comparison(test, got, oracle, margin).run();
}

Tensors in_dtypes_of(const Tensors& model, Tensors tensors) {
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (tensors[i] && tensors[i]->dtype != model[i]->dtype)
      tensors[i] = converted(*tensors[i], model[i]->dtype);
  }
  return tensors;
}

std::optional<Tensors> run_on(const Case& test, const Tensors& inputs) try {
  Case other = test;
  other.inputs = in_dtypes_of(test.inputs, inputs);
  return run(other);
} catch (const Finding& fault) {
  // An op may have its reasons to fail on such values, whichever status it gives.
  if (fault.kind != Kind::Failure) throw;
  return {};
}

}  // namespace dlop::impl::check

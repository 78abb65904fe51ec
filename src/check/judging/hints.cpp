// Results that are often a bug and sometimes intended: a NaN that vanishes, a maximum that stops at zero, and
// a shift that costs digits. Each is a note, unless a reference says otherwise.
#include <cfloat>

#include "check/base/text.h"
#include "check/base/worker.h"
#include "check/judging/second_opinions.h"
#include "check/running/reference.h"

namespace dlop::impl::check {
namespace {

bool has_nan(const std::optional<Tensor>& tensor) {
  return tensor && std::ranges::any_of(values_of(*tensor), [](double value) { return std::isnan(value); });
}

Case with_value(const Case& test, size_t input, int64_t at, double value) {
  Case other = test;
  other.inputs[input]->set(at, value);
  return other;
}

// Whether other values of that scalar change a float among these results. An op may skip what it masks.
bool reaches(const Baseline& test, size_t input, int64_t at, const Oracle& oracle, size_t result) {
  const std::optional<Tensors> low = oracle(with_value(test, input, at, -100).inputs);
  const std::optional<Tensors> high = oracle(with_value(test, input, at, 100).inputs);
  return low && high && (*low)[result] && (*high)[result] && is_inexact(test.results[result]->dtype) &&
         (*low)[result]->bytes != (*high)[result]->bytes;
}

void try_nan(const Baseline& test, size_t input, int64_t at) {
  const Case spoilt = with_value(test, input, at, NAN);
  const Circumstance nan(text("with NaN for {}", test.inputs[input]->scalar_name(at)));
  const std::optional<Tensors> got = run_on(spoilt, spoilt.inputs);
  if (!got) return;
  if (const std::optional<Truth> reference = reference_of(spoilt)) {
    const std::optional<Tensors> expected = reference->oracle(spoilt.inputs);
    for (size_t i = 0; expected && i < got->size(); ++i) {
      if (!(*got)[i] || !has_nan((*expected)[i]) || !all_finite({(*got)[i]})) continue;
      if (!reaches(test, input, at, reference->oracle, i)) continue;
      const std::vector<double> values = values_of(*(*expected)[i]);
      const int64_t lost =
          std::ranges::find_if(values, [](double x) { return std::isnan(x); }) - values.begin();
      const Tensor result = widened(*(*got)[i]);
      if (lost >= result.size()) continue;
      found(Kind::SwallowedNan, text("{} is {:.9g}, where {} gives nan", result.scalar_name(lost),
                                     result.get(lost), reference->name));
    }
    if (has_reference(test.checked->op.name)) return;
  }
  if (!all_finite(*got) || !test.checked->op.fusions.empty() || test.checked->op.draws > 0) return;
  const Oracle own = [&](const Tensors& inputs) { return run_on(test, inputs); };
  for (size_t i = 0; i < got->size(); ++i) {
    if ((*got)[i] && reaches(test, input, at, own, i))
      note("nan", text("no result is NaN, though '{}' depends on it", (*got)[i]->name));
  }
}

// As a mask puts it there. Formulas that are the same on all finite values differ here.
void try_minus_infinity(const Baseline& test, size_t input, int64_t at) {
  const Case masked = with_value(test, input, at, -INFINITY);
  const std::optional<Truth> reference =
      has_reference(test.checked->op.name) ? reference_of(masked) : std::nullopt;
  if (!reference || has_noted("infinity")) return;
  const Circumstance infinite(text("with -inf for {}", test.inputs[input]->scalar_name(at)));
  const std::optional<Tensors> got = run_on(masked, masked.inputs);
  if (const auto differs = got ? disagreement(masked, *got, reference->oracle) : std::nullopt)
    note("infinity", differs->words(reference->name));
}

// Whether each scalar of `b` is that of `a` plus `change`.
bool moves_by(const Tensor& a, const Tensor& b, double change) {
  return std::ranges::equal(values_of(a), values_of(b), [&](double x, double y) {
    return std::abs(y - x - change) <= 1e-4 * (std::abs(x) + std::abs(change)) + 1e-6;
  });
}

// A maximum or a minimum follows a shift of its input, on both sides of zero.
void try_other_side(const Baseline& test, int param, size_t result, double side) {
  const auto shifted = [&](double by) {
    const std::optional<Baseline> other = try_at(test, {1, by * side, param});
    return other ? other->results[result] : std::nullopt;
  };
  const std::optional<Tensor> near = shifted(4);
  const std::optional<Tensor> far = shifted(16);
  if (!near || !far || !moves_by(*near, *far, 12 * side)) return;
  const std::optional<Tensor> opposite = shifted(-16);
  const double largest = opposite ? largest_in(values_of(*opposite)) : 1;
  if (largest > FLT_MIN) return;
  const Circumstance signs(
      text("with all of '{}' {}", test.signature().inputs[param].name, side > 0 ? "negative" : "positive"));
  const std::string words =
      text("'{}' is {:g}, though it follows the values on the other side of zero", opposite->name, largest);
  if (largest > 0) found(Kind::WrongValue, words + "\nThat is the least positive float, and not the lowest");
  note("side", text("{}, as a {} does that starts from 0", words, side > 0 ? "maximum" : "minimum"));
}

// A softmax or a norm gives the same for shifted values, unless its formula loses their digits.
void try_far_shift(const Baseline& usual, int param, size_t result) {
  const Tensor& plain = *usual.results[result];
  for (const double by : {-16, 16}) {
    const std::optional<Baseline> other = try_at(usual, {1, by, param});
    if (!other || !moves_by(plain, *other->results[result], 0)) return;
  }
  const std::optional<Baseline> scaled = try_at(usual, {4, 0, param});
  if (!scaled || !difference({scaled->results[result]}, {plain}, {0.01})) return;
  for (const double by : {-1000, 1000}) {
    const Extreme shift{1, by, param};
    const Circumstance shifted(shift.words(usual.signature()));
    const std::optional<Baseline> far = try_at(usual, shift);
    if (!far) continue;
    Tensors got(far->results.size());
    got[result] = far->results[result];
    const Oracle unshifted = [&](Tensors inputs) {
      Extreme{1, -by, param}.apply(usual.signature(), usual.ranges, inputs);
      return run_on(usual, inputs);
    };
    if (const auto differs = disagreement(*far, got, unshifted, {.steps = 64}))
      note("digits",
           differs->words("the call without that shift") + ", though a small shift changes nothing");
  }
}

bool is_unbounded(const Range& range) {
  return std::isinf(range.low) && std::isinf(range.high) && !range.sorted && !range.distinct;
}

}  // namespace

void probe_hints(const Baseline& test) {
  const std::optional<Baseline> usual = test.has_elements() ? try_at(test, {}) : std::nullopt;
  if (!usual || !usual->made_up || !all_finite(usual->results)) return;
  for (const int param : float_params(test.signature())) {
    const auto input = static_cast<size_t>(test.input_at(param));
    if (input >= test.inputs.size() || !test.inputs[input]) continue;
    const Tensor& tensor = *usual->inputs[input];
    if (!is_float(tensor.dtype) || !is_unbounded(test.ranges[input]) || tensor.size() == 0) continue;
    for (const int64_t at : {int64_t{0}, tensor.size() - 1}) {
      if (!test.checked->waives(Kind::SwallowedNan)) try_nan(*usual, input, at);
      try_minus_infinity(*usual, input, at);
    }
    if (tensor.dtype.bits < 32 || has_reference(test.checked->op.name)) continue;
    for (size_t i = 0; i < usual->outputs.size(); ++i) {
      const auto& result = usual->results[i];
      if (!result || !is_float(result->dtype) || result->size() == 0) continue;
      try_far_shift(*usual, param, i);
      if (result->size() >= tensor.size()) continue;
      for (const double side : {1, -1}) try_other_side(*usual, param, i, side);
    }
  }
}

}  // namespace dlop::impl::check

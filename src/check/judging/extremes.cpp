// Runs a call on values far from the usual ones. Few results there can be called wrong without a second
// opinion, which comes from a reference, from a wider dtype, or from the op's own results on the way there.
#include "check/base/text.h"
#include "check/base/worker.h"
#include "check/judging/second_opinions.h"

namespace dlop::impl::check {
namespace {

// Many a sound formula loses digits on tiny values, while a misplaced epsilon is wrong outright.
constexpr double kLeastWhenTiny = 0.02;
constexpr double kTiny = 1e-4;
// Beyond this, a shift costs a variance that is made in one pass more than rounding, as its author may know.
constexpr double kMostShift = 24;

// The first scalar that is finite in `before` and not in `after`.
std::optional<std::pair<size_t, int64_t>> first_lost(const Tensors& before, const Tensors& after) {
  for (size_t i = 0; i < after.size(); ++i) {
    if (!after[i] || !before[i] || after[i]->size() != before[i]->size()) continue;
    for (int64_t at = 0; at < after[i]->size(); ++at) {
      if (!std::isfinite(after[i]->get(at)) && std::isfinite(before[i]->get(at))) return std::pair(i, at);
    }
  }
  return {};
}

// Whether an input, or a result that users see, is near the end of its dtype's range.
bool is_huge(const Baseline& test) {
  const auto huge = [](const std::optional<Tensor>& tensor) {
    return tensor && is_inexact(tensor->dtype) &&
           largest_in(values_of(*tensor)) > std::sqrt(greatest(tensor->dtype)) * 4;
  };
  for (size_t i = 0; i < test.results.size(); ++i) {
    const bool saved = i < test.outputs.size() &&
                       spec_at(test.signature().outputs, i, test.outputs.size()).has(DLOP_PARAM_SAVED);
    if (!saved && huge(test.results[i])) return true;
  }
  return std::ranges::any_of(test.inputs, huge);
}

// A result that truly overflows, as exp's does, first grows to the end of the range. One that jumps there
// from an ordinary value has met the end of its domain, as log's does, or else an overflow on its way.
void trace_overflow(const Baseline& usual, const Baseline& far, const Extreme& extreme) {
  if (usual.checked->waives(Kind::NeedlessOverflow) || extreme.scale < 1) return;
  if (!first_lost(usual.results, far.results)) return;
  Baseline last_finite = usual;
  Baseline first_not = far;
  double low = 0;
  double high = 1;
  for (int step = 0; step < 16; ++step) {
    const double middle = (low + high) / 2;
    std::optional<Baseline> between = try_at(usual, extreme.partly(middle));
    if (!between) return;
    const bool lost = first_lost(usual.results, between->results).has_value();
    (lost ? high : low) = middle;
    (lost ? first_not : last_finite) = std::move(*between);
  }
  // A shift takes values through zero, where most domains end, and where a power underflows.
  if (is_huge(last_finite) || (extreme.offset != 0 && std::abs(extreme.offset * high) < 3)) return;
  if (!run_on(first_not, first_not.inputs) || !left_the_range()) return;
  const auto [result, at] = *first_lost(usual.results, first_not.results);
  const auto& specs = usual.signature().outputs;
  if (result < usual.outputs.size() && spec_at(specs, result, usual.outputs.size()).has(DLOP_PARAM_SAVED))
    return;
  const Tensor& before = *last_finite.results[result];
  if (at >= before.size()) return;
  found(Kind::NeedlessOverflow,
        text("{} is {}, since a value on the way to it leaves the dtype's range\n"
             "The result itself does not: it is {:.6g} just before that happens, {}",
             before.scalar_name(at), far.results[result]->get(std::min(at, far.results[result]->size() - 1)),
             before.get(at), extreme.partly(high).words(usual.source->signature())));
}

void compare_with_wider(const Baseline& far, const Extreme& extreme, bool left_range, double least) {
  // With no epsilon of its own, an op may take its dtype's.
  const bool has_number =
      std::ranges::any_of(far.call.attrs, [](auto& attr) { return !attr.floats.empty(); });
  if (extreme.scale < 1 && !has_number) return;
  const std::optional<Widened> wide = widened_call(far);
  const auto differs = wide ? wide->disagreement_of(far, far.results, least) : std::nullopt;
  if (!differs) return;
  const std::string words = differs->words(text("the same call in {}", wide->name));
  if (!std::isfinite(differs->got) && (left_range || std::isinf(differs->got))) {
    if (!far.checked->waives(Kind::NeedlessOverflow)) found(Kind::NeedlessOverflow, words);
  } else if (std::abs(extreme.offset) > kMostShift) {
    note("digits", words);
  } else if (!left_range || !far.checked->waives(Kind::NeedlessOverflow)) {
    found(Kind::DtypeMismatch, words);
  }
}

// "\nThe inputs are x = [1, 2]", if they are few.
std::string listed(const Tensors& inputs) {
  constexpr size_t kMostListed = 12;
  std::vector<std::string> parts;
  size_t count = 0;
  for (const auto& input : inputs) {
    if (!input) continue;
    std::vector<std::string> items;
    for (const double value : values_of(*input)) {
      if (++count > kMostListed) return "";
      items.push_back(text("{:.6g}", value));
    }
    parts.push_back(text("{} = {}", input->name, bracketed(items)));
  }
  return "\nIts inputs are then " + join(parts);
}

}  // namespace

std::optional<Baseline> try_at(const Case& test, const Extreme& extreme) try {
  std::optional<Case> other = test.at(extreme);
  // A backward gets what its forward gave, which may have overflowed or left its domain.
  if (!other || !all_finite(other->inputs)) return {};
  Tensors results = run(*other);
  return Baseline{std::move(*other), std::move(results)};
} catch (const Finding& fault) {
  if (fault.kind != Kind::Failure) throw;
  return {};
}

void probe_extremes(const Baseline& test) {
  const std::optional<Baseline> usual = test.has_elements() ? try_at(test, {}) : std::nullopt;
  if (!usual) return;
  const Signature& source = test.source->signature();
  // The tiniest values are there to meet an epsilon. A formula with none may have no digits left for them.
  const bool has_epsilon = std::ranges::any_of(test.call.attrs, [](auto& attr) {
    return std::ranges::any_of(attr.floats, [](double value) { return std::abs(value) < kTiny; });
  });
  for (const Extreme& extreme : extremes_of(source)) {
    if (extreme.scale > 0 && extreme.scale < kTiny && !has_epsilon) continue;
    const Circumstance there(extreme.words(source));
    const std::optional<Baseline> far = try_at(test, extreme);
    if (!far) continue;
    const bool left_range = left_the_range();
    const double least = extreme.scale < 1 ? kLeastWhenTiny : 0;
    try {
      trace_overflow(*usual, *far, extreme);
      // So far out, 16 bits leave a row nothing of its differences.
      if (test.is_narrow() && std::abs(extreme.offset) > kMostShift) continue;
      compare_with_reference(*far, far->results, least);
      compare_with_wider(*far, extreme, left_range, least);
    } catch (Finding& finding) {
      finding.message += listed(far->inputs);
      throw;
    }
  }
}

}  // namespace dlop::impl::check

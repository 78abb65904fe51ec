// Holds an op to its NumPy function, or to its body.
#include "check/base/text.h"
#include "check/base/worker.h"
#include "check/judging/second_opinions.h"
#include "check/running/reference.h"

namespace dlop::impl::check {
namespace {

constexpr double kReferenceSteps = 64;
constexpr int64_t kSmall = 256;  // elements in a call

// What the present worker has learnt of its op's reference.
struct {
  double slow_call = 0;  // in seconds
  int64_t most_elements = INT64_MAX;
  double tolerance = 0;
  int64_t answers = 0;
  std::string failure;
} learnt;

std::optional<Tensors> from_file(const Case& test, const Tensors& inputs) {
  Answer answer = ask_reference(test, inputs);
  if (!answer.failure.empty()) {
    // NumPy refuses many an empty array, on which there is nothing to compare anyway.
    if (!test.has_elements()) return {};
    note("reference", text("its reference {}; such calls were not compared", answer.failure));
    if (learnt.failure.empty()) learnt.failure = answer.failure;
    return {};
  }
  learnt.answers += test.has_elements();
  learnt.tolerance = answer.tolerance;
  if (answer.seconds > learnt.slow_call)
    learnt.most_elements = std::min(learnt.most_elements, std::max(test.elements(), kSmall));
  return std::move(answer.results);
}

}  // namespace

void set_slow_reference(double seconds) { learnt.slow_call = seconds; }

void report_on_reference() {
  if (learnt.most_elements != INT64_MAX)
    tell(kLeftOut, text("the reference on calls of over {} elements", learnt.most_elements));
  if (learnt.answers == 0 && !learnt.failure.empty()) tell(kUnchecked, "its reference " + learnt.failure);
}

std::optional<Truth> reference_of(const Case& test) {
  if (has_reference(test.checked->op.name)) {
    if (test.elements() > learnt.most_elements) return {};
    return Truth{"the reference", [&test](const Tensors& inputs) { return from_file(test, inputs); }};
  }
  if (!has_body(test.checked->op)) return {};
  return Truth{"its body", [&test](const Tensors& inputs) { return run_body(test, inputs); }};
}

void compare_with_reference(const Case& test, const Tensors& got, double least) {
  const std::optional<Truth> reference = reference_of(test);
  if (!reference) return;
  // The function tells its tolerance with its first answer, which both comparisons share.
  const std::optional<Tensors> expected = reference->oracle(test.inputs);
  if (!expected) return;
  const Oracle oracle = [&](const Tensors& inputs) {
    return &inputs == &test.inputs ? expected : reference->oracle(inputs);
  };
  Margin margin{kReferenceSteps, std::max(least, learnt.tolerance)};
  if (const auto differs = disagreement(test, got, oracle, margin)) {
    // A generated op's loops cannot differ from its body but by the range of their dtype.
    const bool overflows = !std::isfinite(differs->got) && !has_reference(test.checked->op.name);
    if (overflows && test.checked->waives(Kind::NeedlessOverflow)) return;
    found(overflows ? Kind::NeedlessOverflow : Kind::WrongValue, differs->words(reference->name));
  }
  const bool in_f64 = std::ranges::any_of(got, [](auto& each) { return each && each->dtype == kF64; });
  if (!in_f64 || !test.made_up || test.elements() > kSmall || has_noted("f32")) return;
  margin.finest = 0x1p-44;
  if (const auto differs = disagreement(test, got, oracle, margin))
    note("f32", text("{}, so its f64 kernel rounds something to f32", differs->words(reference->name)));
}

void probe_reference(const Baseline& test) {
  compare_with_reference(test, test.results, 0);
  if (has_reference(test.checked->op.name)) try_one_sign(test, compare_with_reference);
}

}  // namespace dlop::impl::check

// Offsets of 32 bits wrap around past 2^31 elements. If a few thousand zeros before a call's values do not
// change its results, then billions must not either.
#include <ctime>

#include "check/base/text.h"
#include "check/base/worker.h"
#include "check/calls/generator.h"
#include "check/judging/probes.h"
#include "check/running/vast_call.h"

namespace dlop::impl::check {
namespace {

constexpr int64_t kStep = 768;    // of zeros, so that the values keep their place in a vector or a block
constexpr double kGlance = 0.03;  // seconds, in which a count that is cut to 32 bits shows
constexpr double kPatience = 30;  // seconds, for the calls that confirm a fault
constexpr int64_t kFarReach = 256;

struct Plan {
  int64_t elements;
  int64_t reach;   // see run_at_end
  double seconds;  // that it may take
};

struct Verdict {
  std::optional<Finding> fault;
  bool is_done = false;   // in the time that it had
  bool was_vast = false;  // fewer zeros changed nothing, so the vast call was started
  bool loses = false;
  bool skips = false;
  bool strays = false;  // the fault is an access out of bounds
};

std::string spell_vast(const Case& test, const Stretch& stretch, int64_t zeros) {
  Call call = test.call;
  for (size_t i = 0; i < call.inputs.size(); ++i) {
    if (const int dim = stretch.dims[test.outputs.size() + i]; dim >= 0) call.inputs[i]->dims[dim] += zeros;
  }
  return spell(test.signature(), call);
}

// Runs in a worker of its own.
void compare_ends(const Case& test, const Stretch& stretch, const Plan& plan) {
  const auto zeros_for = [&](int64_t elements) { return (elements / stretch.width / kStep + 1) * kStep; };
  const double most = std::max(plan.seconds, 0.1);
  std::optional<Tensors> expected = run_at_end(test, stretch, kStep, plan.reach, most + 1);
  if (!expected) return tell("done");
  const Tolerance tolerance = rounding(test.inputs, *expected);
  double seconds = 0;
  int64_t timed = 0;
  for (const int64_t zeros : {2 * kStep, zeros_for(plan.elements / (plan.seconds < 1 ? 2048 : 64))}) {
    if (zeros <= timed) continue;
    const std::clock_t start = std::clock();
    const std::optional<Tensors> again = run_at_end(test, stretch, timed = zeros, plan.reach, most / 4);
    seconds = static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC;
    for (size_t i = 0; i < expected->size(); ++i) {
      if (!again || difference({(*again)[i]}, {(*expected)[i]}, tolerance)) (*expected)[i].reset();
    }
    if (std::ranges::none_of(*expected, &std::optional<Tensor>::has_value)) return tell("done");
  }
  const int64_t zeros = zeros_for(plan.elements);
  const bool is_in_reach = seconds / static_cast<double>(timed) * static_cast<double>(zeros) <= plan.seconds;
  tell("due");
  const Circumstance vast(text("in the call {}", spell_vast(test, stretch, zeros)));
  const std::optional<Tensors> got =
      run_at_end(test, stretch, zeros, plan.reach, is_in_reach ? 1.15 * plan.seconds : kGlance);
  if (const auto differs = got ? difference(*got, *expected, tolerance) : std::nullopt) {
    found(Kind::IndexOverflow, text("{} as with fewer zeros\nAll is zero but the last {} entries of the long "
                                    "dimension, from which that index counts",
                                    *differs, stretch.length));
  }
  tell("done");
}

Verdict attempt(const Case& test, const Stretch& stretch, const Plan& plan) try {
  const Outcome outcome = run_in_worker([&] { compare_ends(test, stretch, plan); }, 2 * kPatience);
  const auto& lines = outcome.lines;
  const auto due = std::ranges::find(lines, "due");
  const auto then_says = [&](const char* word) { return std::find(due, lines.end(), word) != lines.end(); };
  Verdict verdict{{},
                  outcome.finding || std::ranges::count(lines, "done") > 0,
                  due != lines.end(),
                  then_says(kLoses),
                  then_says(kSkips)};
  if (!outcome.finding || !verdict.was_vast) return verdict;
  // An op may refuse such a call, or fail for want of memory in any way. A stray access has no such excuse.
  const Kind kind = outcome.finding->kind;
  verdict.strays = kind == Kind::OutOfBoundsRead || kind == Kind::OutOfBoundsWrite;
  if (kind == Kind::IndexOverflow || verdict.strays)
    verdict.fault = {Kind::IndexOverflow, outcome.finding->message};
  return verdict;
} catch (const std::runtime_error&) {
  return {};  // there are not so many addresses
}

// A run that skips items or loses results may be wrong for that reason. Then it is wrong below the limit too,
// or right once it skips fewer. Returns whether the call was done.
bool settle(const Case& test, const Stretch& stretch, const Plan& plan, const Verdict& verdict) {
  if (!verdict.fault) return verdict.is_done;
  if (verdict.skips || (verdict.loses && !verdict.strays)) {
    const Verdict below = attempt(test, stretch, {int64_t{1} << 30, plan.reach, kPatience});
    if (!below.is_done || !below.was_vast || below.fault) return false;
  }
  if (verdict.skips) {
    const Verdict fuller = attempt(test, stretch, {plan.elements, kFarReach, kPatience});
    if (!fuller.fault) return fuller.is_done;
  }
  throw Finding(*verdict.fault);
}

// Each dimension that an assignment can lengthen, with the outermost ones first.
std::vector<Stretch> stretches_of(const Case& test, CallGenerator& generator, const Assignment& assignment) {
  constexpr int64_t kMore = 192;
  constexpr size_t kMost = 6;
  std::vector<Stretch> stretches;
  for (size_t name = assignment.sizes.size(); name-- > 0;) {
    if (assignment.sizes[name].empty() || stretches.size() == kMost) continue;
    Assignment longer = assignment;
    longer.sizes[name][0] += kMore;
    const std::optional<Call> call = generator.call_of(longer);
    const std::optional<Case> other = call ? test.remake(*call, test.seed, {}) : std::nullopt;
    if (const auto stretch = other ? stretch_between(test, *other, kMore) : std::nullopt)
      stretches.push_back(*stretch);
  }
  std::ranges::stable_partition(stretches, &Stretch::is_outermost);
  return stretches;
}

// A strided op meets such offsets with only a few elements.
void try_far_strides(const Case& test) {
  const Baseline dense{test, run(test)};
  for (const Layout layout : {Layout::FirstFarApart, Layout::LastFarApart}) {
    const Circumstance far(
        text("in the call {}, with each tensor's {} dimension spread over 2^32 elements",
             spell(test.signature(), test.call), layout == Layout::FirstFarApart ? "first" : "last"),
        Kind::IndexOverflow);
    try {
      const std::vector layouts(test.inputs.size() + test.outputs.size(), layout);
      dense.expect(run(test, {.layouts = layouts, .extent = Extent::Vast}), Kind::IndexOverflow);
    } catch (const Refusal&) {
      return;
    }
  }
}

}  // namespace

void probe_vast(CaseMaker& maker, uint64_t seed, double seconds) {
  if (maker.has_only_samples() || maker.checked().waives(Kind::IndexOverflow)) return;
  CallGenerator generator(maker.source(), PartialCall(maker.source().signature()));
  const auto assignment = generator.generate({CallStyle::Sizes::Last, 64, 0, 2, 0, true}, seed);
  const std::optional<Case> test =
      assignment ? maker.make(*generator.call_of(*assignment), seed, Extreme{}) : std::nullopt;
  if (!test) return;
  const std::vector<Stretch> stretches = stretches_of(*test, generator, *assignment);
  bool all_done = true;
  for (const Stretch& stretch : stretches) {
    // This is past the range of unsigned offsets too. It is quick if the op has a parallel_for, or gathers.
    const Plan quick{int64_t{1} << 32, 1, 0.4};
    if (settle(*test, stretch, quick, attempt(*test, stretch, quick))) continue;
    const Plan whole{int64_t{1} << 31, 1, &stretch == &stretches[0] || seconds > kPatience ? seconds : 0};
    all_done &=
        whole.seconds > quick.seconds && settle(*test, stretch, whole, attempt(*test, stretch, whole));
  }
  if ((test->checked->op.flags & DLOP_OP_STRIDED) != 0) try_far_strides(*test);
  if (!all_done) tell(kLeftOut, kVastCalls);
}

}  // namespace dlop::impl::check

#include "check/job.h"

#include <ctime>
#include <set>
#include <utility>

#include "check/base/text.h"
#include "check/base/worker.h"
#include "check/calls/schedule.h"
#include "check/judging/second_opinions.h"
#include "check/loading.h"
#include "check/running/case_maker.h"
#include "check/running/services.h"

namespace dlop::impl::check {
namespace {

constexpr int kSeedsPerStep = 3;     // a smaller call has fewer values with which to hit a fault
constexpr int64_t kSmall = 1 << 11;  // elements in a call
constexpr int64_t kMedium = 1 << 17;
constexpr size_t kMostNotes = 3;

// In seconds of the processor's time, so that a busy machine checks as much.
struct Budget {
  double slow_run;         // at which a ladder of sizes ends
  double slow_derivative;  // likewise, for all the runs of one call's finite differences
  double slow_reference;   // on one call
  double brief_calls;      // for all of them
  double vast_call;        // for an op and its derivatives together
};

Budget budget_for(Effort effort) {
  return effort == Effort::Thorough ? Budget{0.2, 5, 2, 60, 120} : Budget{0.01, 0.08, 0.05, 0.3, 3.2};
}

double seconds_since(std::clock_t start) {
  return static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC;
}

// The calls that a probe gets.
enum class Share {
  Small,
  Medium,
  Large,  // all but the brief ones
  All,
  Extreme,  // those that are scheduled for it
};

struct Probe {
  void (*run)(const Baseline&);
  Share share;
};

// Each has all the calls before the next has any, so that a fault is found as its plainest kind.
std::vector<Probe> probes_for(bool on_device) {
  using enum Share;
  std::vector<Probe> probes{{probe_threads, Large}, {probe_races, Large}};
  if (on_device) probes = {{probe_against_cpu, Medium}, {probe_stream, Medium}, {probe_capture, Medium}};
  probes.insert(probes.end(), {{probe_optional_outputs, Medium},
                               {probe_reuse, Medium},
                               {probe_strides, Medium},
                               {probe_batch, Medium},
                               {probe_order, Medium},
                               {probe_shards, Medium},
                               {probe_state, Small}});
  if (on_device) {
    probes.push_back({probe_reference, Medium});
    return probes;
  }
  probes.insert(probes.end(), {{probe_leaks, Small},
                               {probe_reference, All},
                               {probe_axes, Medium},
                               {probe_fusions, Medium},
                               {probe_dtypes, All},
                               {probe_symmetries, All},
                               {probe_extremes, Extreme},
                               {probe_hints, Extreme}});
  return probes;
}

struct Attempt {
  Assignment assignment;
  Call call;
  uint64_t seed;
};

class JobRun {
 public:
  JobRun(const Options& options, const Job& job, const Op& op)
      : options_(options),
        job_(job),
        maker_(op, job.derivative ? ValueStyle::Smooth : ValueStyle::Awkward),
        budget_(budget_for(options.effort)) {
    const CheckedOp& source = maker_.source();
    for (int i = 0; i < std::ssize(source.samples) && !options.call; ++i) {
      for (const int64_t types : {0, -1})
        schedule_.push_back({{.rank = 1, .types = types, .plain = true}, i, -1, false, true});
    }
    if (options.call) {
      schedule_.push_back({{.rank = 1, .types = 0, .plain = true}});
    } else if (!maker_.has_only_samples()) {
      const auto more = (job.derivative                ? schedule_gradient_calls
                         : job.stage == Stage::History ? schedule_history_calls
                                                       : schedule_calls)(source.signature(), options.effort);
      schedule_.insert(schedule_.end(), more.begin(), more.end());
    }
    set_slow_reference(budget_.slow_reference);
  }

  void check() {
    if (job_.stage == Stage::Vast) return probe_vast(maker_, options_.seed, budget_.vast_call - job_.spent);
    for (const Kind kind : maker_.checked().waivers) {
      if (!job_.derivative && job_.device.empty()) tell(kNote, text("it waives {}", name_of(kind)));
    }
    if (job_.derivative && maker_.checked().waives(is_tangent() ? Kind::WrongTangent : Kind::WrongGradient))
      return;
    std::set<std::string> seen;
    double brief_time = 0;
    for (int index = 0; index < std::ssize(schedule_); ++index) {
      const bool is_sweep = schedule_[index].brief && schedule_[index].ladder < 0;
      if (slow_ladders_.contains(schedule_[index].ladder) || (is_sweep && brief_time > budget_.brief_calls)) {
        tell(kLeftOut, is_sweep ? "some sizes around vectors and blocks" : "the larger calls");
        continue;
      }
      const std::clock_t start = std::clock();
      set_place({});
      CallGenerator generator = generator_for(schedule_[index]);
      const std::optional<Attempt> attempt = first_attempt(generator, index);
      if (attempt) {
        // Each call is tried twice at most, with other values.
        const std::string call = spell(maker_.source().signature(), attempt->call);
        if (seen.insert(call).second || seen.insert(call + ',').second) begin(*attempt, index);
      } else if (schedule_[index].sample >= 0) {
        found(Kind::BadStatement, text("its sample number {} is not valid: {}", schedule_[index].sample + 1,
                                       generator.refusal()));
      } else if (seen.empty()) {
        why_ = "no valid call could be made: " + generator.refusal();
        if (index == 12) break;
      }
      if (is_sweep) brief_time += seconds_since(start);
    }
    if (job_.stage == Stage::History) return;
    finish();
    report_on_reference();
    tell(kCalls, text("{}", tried_));
    if (job_.derivative && tried_ > 0 && !measurable_) {
      return tell(kNote, text("its {} was not checked, since it has FP8 tensors or no real output",
                              is_tangent() ? "tangent" : "gradient"));
    }
    // Among refusals, a few calls may get through by luck.
    const int64_t needed = refused_ && !maker_.has_only_samples() ? 4 : 1;
    if (options_.call ? tried_ == 0 : useful_ < needed) tell(kUnchecked, why_);
  }

  // Ends with the finding of the first smaller call that has one.
  void shrink(const ShrinkPath& path) {
    CallGenerator generator = generator_for(schedule_[path.scheduled]);
    Attempt failing = *first_attempt(generator, path.scheduled);
    for (const int step : path.steps) {
      failing.assignment = generator.simpler(failing.assignment)[step / kSeedsPerStep];
      failing.seed += step % kSeedsPerStep;
    }
    const std::vector<Assignment> simpler = generator.simpler(failing.assignment);
    for (int step = path.next; step < std::ssize(simpler) * kSeedsPerStep; ++step) {
      const std::optional<Call> call = generator.call_of(simpler[step / kSeedsPerStep]);
      if (!call) continue;
      begin({{}, *call, failing.seed + step % kSeedsPerStep}, step);
      finish();
    }
  }

 private:
  bool is_tangent() const { return job_.derivative == rules::Direction::Tangent; }

  CallGenerator generator_for(const ScheduledCall& scheduled) const {
    const CheckedOp& source = maker_.source();
    if (options_.call) return {source, parse_call(source.signature(), *options_.call)};
    return {source,
            scheduled.sample >= 0 ? source.samples[scheduled.sample] : PartialCall(source.signature())};
  }

  std::optional<Attempt> first_attempt(CallGenerator& generator, int index) const {
    const uint64_t seed = options_.call ? options_.seed : options_.seed * 1000 + index;
    const std::optional<Assignment> assignment = generator.generate(schedule_[index].style, seed);
    if (!assignment) return {};
    return Attempt{*assignment, *generator.call_of(*assignment), seed};
  }

  // Gives a call its first probe.
  void begin(const Attempt& attempt, int index) {
    const std::string source = spell(maker_.source().signature(), attempt.call);
    Place place{index, 0, attempt.seed, source, source};
    set_place(place);
    if (job_.stage == Stage::History)
      return probe_history(maker_, attempt.call, attempt.seed, options_.timeout);
    std::optional<Case> made = maker_.make(attempt.call, attempt.seed);
    if (!made) {
      if (why_.empty() || !refused_) why_ = "no valid call could be made: " + maker_.refusal();
      return;
    }
    if (&maker_.source() != &maker_.checked()) place.call = spell(made->signature(), made->call);
    set_place(place);
    try {
      const int ladder = job_.shrinking ? -1 : schedule_[index].ladder;
      if (job_.derivative) {
        const std::clock_t start = std::clock();
        const auto probe = is_tangent() ? probe_tangent : probe_gradient;
        const std::optional<int64_t> measured = probe(*made);
        if (ladder >= 0 && seconds_since(start) > budget_.slow_derivative) slow_ladders_.insert(ladder);
        place.probe = 1;
        set_place(place);
        const bool is_due = !job_.shrinking || job_.shrinking->probe == place.probe;
        if (measured && is_due && gets(Share::Extreme, place, made->elements())) probe_far(*made, probe);
        useful_ += measured.value_or(0);
        measurable_ |= measured.has_value();
        if (!refused_) why_ = "no derivative could be measured";
      } else {
        const Baseline& baseline = baselines_.emplace_back(place, probe_memory(std::move(*made))).second;
        useful_ += baseline.has_elements();
        if (ladder >= 0) {
          const double seconds = seconds_of(baseline);
          if (seconds > budget_.slow_run) slow_ladders_.insert(ladder);
          // A clause can make one rung far higher than the last.
          if (seconds > 10 * budget_.slow_run) baselines_.pop_back();
        }
        if (!refused_) why_ = "every valid call was empty";
      }
      ++tried_;
    } catch (const Refusal& refusal) {
      note_refusal(place.call, refusal.message);
    }
  }

  void note_refusal(const std::string& call, const std::string& message) {
    if (!std::exchange(refused_, true))
      why_ = text("it refuses nearly every call, so it may need a domain; for {}, {}", call, message);
    if (refusals_.size() < kMostNotes && refusals_.insert(message).second) {
      tell(kNote, text("for {}, and at other sizes, {}", call, message));
    }
  }

  // The first run makes the helpers' plans.
  static double seconds_of(const Baseline& baseline) {
    Runner runner;
    runner.run(baseline);
    const std::clock_t start = std::clock();
    runner.run(baseline);
    return seconds_since(start);
  }

  bool gets(Share share, const Place& place, int64_t elements) const {
    const bool is_thorough = options_.effort == Effort::Thorough;
    if (options_.call) {
      // Judging values takes several copies in f64, and extreme ones take dozens of runs.
      const int64_t most = share == Share::Extreme ? kMedium
                           : share == Share::All   ? 128 * kMedium
                                                   : INT64_MAX;
      if (elements > most && !is_thorough) tell(kLeftOut, "the values of so large a call");
      return elements <= most || is_thorough;
    }
    // A call that is being made smaller has only the probe that it failed.
    const ScheduledCall scheduled = job_.shrinking ? ScheduledCall{.extreme = true} : schedule_[place.index];
    if (share == Share::Extreme)
      return scheduled.extreme ? elements <= kMedium : is_thorough && elements <= kSmall && !scheduled.brief;
    if (scheduled.brief) return share == Share::All;
    return elements <= (share == Share::Small ? kSmall : share == Share::Medium ? kMedium : INT64_MAX);
  }

  void finish() {
    const std::vector<Probe> probes = probes_for(!job_.device.empty());
    for (int number = 1; number <= std::ssize(probes); ++number) {
      if (job_.shrinking && job_.shrinking->probe != number) continue;
      for (auto& [place, baseline] : baselines_) {
        place.probe = number;
        set_place(place);
        if (gets(probes[number - 1].share, place, baseline.elements())) probes[number - 1].run(baseline);
      }
    }
    baselines_.clear();
  }

  const Options& options_;
  const Job& job_;
  CaseMaker maker_;
  Budget budget_;
  std::vector<ScheduledCall> schedule_;
  std::vector<std::pair<Place, Baseline>> baselines_;
  int64_t tried_ = 0;
  int64_t useful_ = 0;  // calls with elements, or derivatives measured
  bool measurable_ = false;
  std::set<int> slow_ladders_;
  bool refused_ = false;
  std::set<std::string> refusals_;
  std::string why_;  // there has been nothing useful
};

}  // namespace

void run_job(const Options& options, const Job& job) {
  const DlopLibrary& library = load_plugin(options);
  load_fused_ops(library);
  instrument(library);
  if (!job.device.empty()) use_device(&open_device(job.device));
  report_faults();
  JobRun run(options, job, *forms_of(library).at(job.form));
  job.shrinking ? run.shrink(*job.shrinking) : run.check();
}

}  // namespace dlop::impl::check

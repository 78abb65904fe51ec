#include "check/job.h"

#include <ctime>
#include <set>
#include <utility>

#include "check/base/text.h"
#include "check/base/worker.h"
#include "check/calls/schedule.h"
#include "check/judging/probes.h"
#include "check/loading.h"
#include "check/running/case_maker.h"
#include "check/running/services.h"

namespace dlop::impl::check {
namespace {

constexpr int kSeedsPerStep = 3;     // a smaller call has fewer values with which to hit a fault
constexpr double kSlowRun = 0.01;    // seconds, at which a ladder of sizes ends
constexpr double kBriefTime = 0.25;  // seconds, for all of an op's brief calls
// The elements in a call, above which it is not probed for state and leaks, and then only for memory and
// threads.
constexpr int64_t kSmall = 1 << 11;
constexpr int64_t kMedium = 1 << 17;
constexpr size_t kMostNotes = 3;

using Probe = void (*)(const Baseline&);

struct Attempt {
  Assignment assignment;
  Call call;
  uint64_t seed;
};

int64_t elements_in(const Case& test) {
  int64_t count = 0;
  for (const auto& input : test.inputs) count += input ? input->size() : 0;
  for (const auto& output : test.outputs) count += output ? std::abs(product(output->dims)) : 0;
  return count;
}

class JobRun {
 public:
  JobRun(const Options& options, const Job& job, const Op& op)
      : options_(options), job_(job), maker_(op, job.derivative ? ValueStyle::Smooth : ValueStyle::Awkward) {
    const CheckedOp& source = maker_.source();
    for (int i = 0; i < std::ssize(source.samples) && !options.call; ++i) {
      for (const int64_t types : {0, -1})
        schedule_.push_back({{.rank = 1, .types = types, .plain = true}, i});
    }
    if (options.call) {
      schedule_.push_back({{.rank = 1, .types = 0, .plain = true}});
    } else if (!maker_.has_only_samples()) {
      const auto more = (job.derivative ? schedule_gradient_calls : schedule_calls)(source.signature());
      schedule_.insert(schedule_.end(), more.begin(), more.end());
    }
  }

  void check() {
    for (const Kind kind : maker_.checked().waivers) {
      if (!job_.derivative && job_.device.empty()) tell(text("{}it waives {}", char{kNote}, name_of(kind)));
    }
    if (job_.derivative && maker_.checked().waives(is_tangent() ? Kind::WrongTangent : Kind::WrongGradient))
      return;
    std::set<std::string> seen;
    double brief_time = 0;
    for (int index = 0; index < std::ssize(schedule_); ++index) {
      if (schedule_[index].grows && slow_) continue;
      if (schedule_[index].brief && brief_time > kBriefTime * CLOCKS_PER_SEC) continue;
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
      if (schedule_[index].brief) brief_time += static_cast<double>(std::clock() - start);
    }
    finish();
    tell(text("{}{}", char{kCalls}, tried_));
    if (job_.derivative && tried_ > 0 && !measurable_) {
      return tell(text("{}its {} was not checked, since it has FP8 tensors or no real output", char{kNote},
                       is_tangent() ? "tangent" : "gradient"));
    }
    // Among refusals, a few calls may get through by luck.
    const int64_t needed = refused_ && !maker_.has_only_samples() ? 4 : 1;
    if (options_.call ? tried_ == 0 : useful_ < needed) tell(text("{}{}", char{kUnchecked}, why_));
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
    std::optional<Case> made = maker_.make(attempt.call, attempt.seed);
    if (!made) {
      if (why_.empty() || !refused_) why_ = "no valid call could be made: " + maker_.refusal();
      return;
    }
    if (&maker_.source() != &maker_.checked()) place.call = spell(made->signature(), made->call);
    set_place(place);
    try {
      if (job_.derivative) {
        const std::optional<int64_t> measured = (is_tangent() ? probe_tangent : probe_gradient)(*made);
        useful_ += measured.value_or(0);
        measurable_ |= measured.has_value();
        if (!refused_) why_ = "no derivative could be measured";
      } else {
        const Baseline& baseline = baselines_.emplace_back(place, probe_memory(std::move(*made))).second;
        useful_ += has_elements(baseline);
        if (!job_.shrinking && schedule_[index].grows) {
          const double seconds = seconds_of(baseline);
          slow_ = seconds > kSlowRun;
          // A clause can make one rung far higher than the last.
          if (seconds > 10 * kSlowRun) baselines_.pop_back();
        }
        if (!job_.shrinking && schedule_[index].brief) baselines_.pop_back();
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
      tell(text("{}for {}, and at other sizes, {}", char{kNote}, call, message));
    }
  }

  static bool has_elements(const Case& test) {
    return std::ranges::none_of(test.inputs, [](auto& input) { return input && product(input->shape) == 0; });
  }

  // By the processor's time, so that a busy machine checks as much. The first run makes the helpers' plans.
  static double seconds_of(const Baseline& baseline) {
    Runner runner;
    runner.run(baseline);
    const std::clock_t start = std::clock();
    runner.run(baseline);
    return static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC;
  }

  // Each probe has all the calls before the next has any, so that a fault is found as its plainest kind.
  void finish() {
    std::vector<Probe> probes{probe_threads, probe_races};
    if (!job_.device.empty()) probes = {probe_against_cpu, probe_stream, probe_capture};
    probes.insert(probes.end(), {probe_optional_outputs, probe_reuse, probe_strides, probe_batch, probe_order,
                                 probe_shards, probe_state});
    if (job_.device.empty()) probes.push_back(probe_leaks);
    for (int number = 1; number <= std::ssize(probes); ++number) {
      if (job_.shrinking && job_.shrinking->probe != number) continue;
      const Probe probe = probes[number - 1];
      for (auto& [place, baseline] : baselines_) {
        place.probe = number;
        set_place(place);
        const int64_t most = probe == probe_state || probe == probe_leaks     ? kSmall
                             : probe == probe_threads || probe == probe_races ? INT64_MAX
                                                                              : kMedium;
        if (options_.call || elements_in(baseline) <= most) probe(baseline);
      }
    }
    baselines_.clear();
  }

  const Options& options_;
  const Job& job_;
  CaseMaker maker_;
  std::vector<ScheduledCall> schedule_;
  std::vector<std::pair<Place, Baseline>> baselines_;
  int64_t tried_ = 0;
  int64_t useful_ = 0;  // calls with elements, or derivatives measured
  bool measurable_ = false;
  bool slow_ = false;
  bool refused_ = false;
  std::set<std::string> refusals_;
  std::string why_;  // there has been nothing useful
};

}  // namespace

void run_job(const Options& options, const Job& job) {
  const DlopLibrary& library = load_plugin(options);
  instrument(library);
  if (!job.device.empty()) use_device(&open_device(job.device));
  report_faults();
  JobRun run(options, job, *forms_of(library).at(job.form));
  job.shrinking ? run.shrink(*job.shrinking) : run.check();
}

}  // namespace dlop::impl::check

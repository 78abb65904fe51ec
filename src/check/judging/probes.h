// The checks of one case. Each throws a Finding, and counts on those before it having found nothing.
#pragma once

#include "check/judging/agreement.h"
#include "check/judging/compare.h"
#include "check/running/case_maker.h"
#include "check/running/runner.h"

namespace dlop::impl::check {

// A case that has passed `probe_memory`, with what a plain run gives.
struct Baseline : Case {
  Tensors results;

  // Throws a finding if `got` differs from the results by more than rounding.
  void expect(const Tensors& got, Kind kind) const;
};

// Bounds, unwritten memory and repeatability. Throws a Refusal if the op takes no such dtypes or attributes.
Baseline probe_memory(Case test);

// The first gives threads a fixed order, so that its findings replay. The second lets them run freely.
void probe_threads(const Baseline& test);
void probe_races(const Baseline& test);
void probe_reuse(const Baseline& test);
void probe_strides(const Baseline& test);
void probe_optional_outputs(const Baseline& test);
void probe_batch(const Baseline& test);
void probe_order(const Baseline& test);
void probe_shards(const Baseline& test);
void probe_state(const Baseline& test);
void probe_leaks(const Baseline& test);

// These judge its values.
void probe_reference(const Baseline& test);
void probe_axes(const Baseline& test);
void probe_fusions(const Baseline& test);
void probe_dtypes(const Baseline& test);
void probe_symmetries(const Baseline& test);
void probe_extremes(const Baseline& test);
void probe_hints(const Baseline& test);

// These start workers of their own, so each must be the first to run an op in its process. `seconds` of the
// processor's time may go to one pass over 2^31 elements.
void probe_history(CaseMaker& maker, const Call& call, uint64_t seed, double timeout);
void probe_vast(CaseMaker& maker, uint64_t seed, double seconds);
inline constexpr const char* kVastCalls = "calls of over 2^31 elements";

// For the device in use.
void probe_against_cpu(const Baseline& test);
void probe_stream(const Baseline& test);
void probe_capture(const Baseline& test);

// Each returns how many derivatives it could measure, or nothing if the dtypes allow none. It throws a
// Refusal if the op, its backward or its tangent op refuses.
std::optional<int64_t> probe_gradient(const Case& test);
std::optional<int64_t> probe_tangent(const Case& test);
// Gives either the call with the values of one input far from zero, where a function may have other branches.
void probe_far(const Case& test, std::optional<int64_t> (*probe)(const Case&));

// The same call with extreme values, and its results. Nothing if the op refuses them, or fails on them.
std::optional<Baseline> try_at(const Case& test, const Extreme& extreme);

}  // namespace dlop::impl::check

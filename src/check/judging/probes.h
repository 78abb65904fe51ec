// The checks of one case. Each throws a Finding, and counts on those before it having found nothing.
#pragma once

#include "check/judging/compare.h"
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

// For the device in use.
void probe_against_cpu(const Baseline& test);
void probe_stream(const Baseline& test);
void probe_capture(const Baseline& test);

// Each returns how many derivatives it could measure, or nothing if the dtypes allow none. It throws a
// Refusal if the op, its backward or its tangent op refuses.
std::optional<int64_t> probe_gradient(const Case& test);
std::optional<int64_t> probe_tangent(const Case& test);

}  // namespace dlop::impl::check

#include "check/base/text.h"
#include "check/base/worker.h"
#include "check/judging/probes.h"

namespace dlop::impl::check {
namespace {

// The first run loads code and makes plans, which would hide a wrong stream and is not meant for capture.
Tensors run_warm(const Case& test, Timing timing, std::string_view words, Kind kind) {
  Runner runner;
  runner.run(test);
  const Circumstance special(words, kind);
  return runner.run(test, {.timing = timing});
}

}  // namespace

void probe_against_cpu(const Baseline& test) {
  if (!runs_on(test.checked->op, kDLCPU) || test.checked->waives(Kind::DeviceMismatch)) return;
  Tensors expected;
  try {
    expected = run(test, {.prefer_cpu = true});
  } catch (const Refusal&) {
    return;
  }
  Tolerance tolerance = rounding(test.inputs, expected);
  // The two devices' maths libraries differ even in f64 if a kernel goes through f32, as random normals do.
  tolerance.relative = std::max(tolerance.relative, 1e-4);
  if (const auto differs = difference(test.results, expected, tolerance)) {
    found(Kind::DeviceMismatch, text("{} as on the CPU", *differs));
  }
}

void probe_stream(const Baseline& test) {
  const char* words = "with its inputs still on their way on the call's stream";
  const Tensors got = run_warm(test, Timing::Held, words, Kind::WrongStream);
  const Circumstance held(words);
  test.expect(got, Kind::WrongStream);
}

void probe_capture(const Baseline& test) {
  const bool waits = std::ranges::any_of(test.signature().outputs,
                                         [](auto& output) { return output.has(DLOP_PARAM_DATA_DEPENDENT); });
  if (waits || (test.checked->op.flags & DLOP_OP_SYNCHRONIZES) != 0) return;
  const char* words = "in a graph, though it does not say that it synchronizes";
  const Tensors got = run_warm(test, Timing::Captured, words, Kind::UnsafeCapture);
  const Circumstance replayed("replayed from a graph, on new inputs and a new random key");
  test.expect(got, Kind::UnsafeCapture);
}

}  // namespace dlop::impl::check

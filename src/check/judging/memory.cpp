#include "check/base/text.h"
#include "check/base/worker.h"
#include "check/judging/probes.h"

namespace dlop::impl::check {
namespace {

// A plain run fills with 0xff, a NaN. These are a huge float, a clear flag, and a huge negative float.
constexpr std::pair<Edge, uint8_t> kOtherRuns[] = {{Edge::Start, 0x5a}, {Edge::End, 0}, {Edge::End, 0xda}};

// A refusal is the op's right if it is about dtypes or attributes, since a kernel may lack some on this
// machine. It is a fault if the same ones work at other sizes.
Tensors first_run(const Case& test) try { return run(test); } catch (const Refusal& refusal) {
  for (uint64_t seed = 0; seed < 8; ++seed) {
    const std::optional<Case> other = test.vary(Change::Sizes, seed);
    if (!other) break;
    const std::string call = spell(other->signature(), other->call);
    try {
      const Circumstance instead(text("in the like call {}", call));
      run(*other);
    } catch (const Refusal&) {
      continue;
    }
    found(Kind::Failure,
          text("{}\nIt takes {}, and its signature and domain allow both", refusal.message, call));
  }
  throw;
}

}  // namespace

void Baseline::expect(const Tensors& got, Kind kind) const {
  if (const auto differs = difference(got, results, rounding(inputs, results))) found(kind, *differs);
}

// Four runs do for a sound op: they differ in all that could be at fault. More runs then tell those apart.
Baseline probe_memory(Case test) {
  Tensors results = first_run(test);
  const Tolerance loose = rounding(test.inputs, results);
  // On a GPU, adding by atomics is the custom.
  const bool may_vary = test.checked->waives(Kind::Nondeterministic) || device_in_use() != nullptr;
  const auto change = [&](const Setup& setup, Tolerance tolerance) {
    return difference(run(test, setup), results, tolerance);
  };
  const Tolerance tolerance = may_vary ? loose : Tolerance{};
  for (const auto& [edge, fill] : kOtherRuns) {
    if (!change({edge, fill, fill}, tolerance)) continue;
    const auto by_output = change({.output_fill = fill}, tolerance);
    const auto by_workspace = change({.workspace_fill = fill}, tolerance);
    const auto by_address = change({.edge = edge}, loose);
    for (int repeat = 0; repeat < 8; ++repeat) {
      if (const auto differs = change({}, tolerance))
        found(Kind::Nondeterministic, text("on a second run, {}", *differs));
    }
    if (by_output) {
      found(
          Kind::UnwrittenOutput,
          text("it leaves an output unwritten, or reads it first: if the buffer starts with other bytes, {}",
               *by_output));
    }
    if (by_workspace) {
      found(Kind::UnwrittenWorkspace,
            text("it reads workspace or scratch that it has not written: if that starts with other bytes, {}",
                 *by_workspace));
    }
    // Alignment may change how a vector loop rounds, but no more.
    if (by_address)
      found(Kind::Nondeterministic, text("with its tensors at other addresses, {}", *by_address));
  }
  return {std::move(test), std::move(results)};
}

}  // namespace dlop::impl::check

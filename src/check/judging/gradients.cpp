// Compares a backward with finite differences, and with itself when fewer gradients are wanted.
#include "check/base/text.h"
#include "check/base/worker.h"
#include "check/judging/differences.h"
#include "check/judging/probes.h"

namespace dlop::impl::check {
namespace {

constexpr int kMostCombined = 4;  // inputs, of which every subset is tried

Claims claims_of(const Case& test, const Differences& differences, size_t input, const Tensor& computed) {
  Claims claims{Kind::WrongGradient, test.checked->op.backward->name, differences.elements_of(input)};
  const Dims positions = test.inputs[input]->dense_positions();
  for (const int64_t at : claims.elements) claims.slopes.push_back(computed.get(positions[at]));
  for (int64_t at = 0; at < computed.size(); ++at) {
    if (std::isfinite(computed.get(at)))
      claims.largest = std::max(claims.largest, std::abs(computed.get(at)));
  }
  claims.in_f32 = [&test, &differences, input, positions](int64_t at) {
    const Case wide = test.with(in_f32(test.inputs));
    Runner runner;
    const Tensors results = wide.as_wired(runner.run(wide));
    return widened(*runner.run_backward(wide, results, in_f32(differences.gradients()))[input])
        .get(positions[at]);
  };
  return claims;
}

// Masks of the params that have gradients: all of a few, and of more, each alone and each left out.
std::vector<uint64_t> proper_subsets(uint64_t all) {
  std::vector<uint64_t> subsets;
  if (std::popcount(all) <= kMostCombined) {
    for (uint64_t some = (all - 1) & all; some != 0; some = (some - 1) & all) subsets.push_back(some);
    return subsets;
  }
  for (uint64_t rest = all; rest != 0; rest &= rest - 1)
    subsets.insert(subsets.end(), {rest & -rest, all ^ (rest & -rest)});
  return subsets;
}

// A framework leaves out the saved outputs that are only `for` gradients which it does not want.
void try_fewer_gradients(const Case& test, const Tensors& gradients, const Tensors& expected) {
  const Signature& signature = test.signature();
  if (std::ranges::none_of(signature.outputs, &TensorSpec::wanted_for)) return;
  const rules::Places places = places_of(signature.inputs, test.inputs.size());
  uint64_t all = 0;
  for (size_t i = 0; i < expected.size(); ++i) all |= uint64_t{expected[i].has_value()} << places.index(i);
  for (const uint64_t wanted : proper_subsets(all)) {
    std::vector<std::string> names;
    for (size_t i = 0; i < signature.inputs.size(); ++i) {
      if ((wanted >> i & 1) != 0) names.push_back(text("'{}'", signature.inputs[i].name));
    }
    const Circumstance fewer(text("with a gradient wanted only for {}", join(names, " and ")),
                             Kind::FalseOptional);
    Runner runner;
    const Tensors results = runner.run(test, {.unwanted = rules::needless_outputs(test.checked->op, wanted)});
    const Tensors got = runner.run_backward(test, test.as_wired(results), gradients, ~wanted);
    for (size_t i = 0; i < got.size(); ++i) {
      if (expected[i] && !got[i] && (wanted >> places.index(i) & 1) != 0)
        found(Kind::FalseOptional,
              text("{} gives no '{}'", test.checked->op.backward->name, expected[i]->name));
    }
    if (const auto differs = difference(got, expected, rounding(test.inputs, expected)))
      found(Kind::FalseOptional, *differs);
  }
}

}  // namespace

std::optional<int64_t> probe_gradient(const Case& test) {
  Differences differences(test, rules::Direction::Backward);
  if (!differences.is_measurable()) return {};
  const Tensors computed =
      differences.runner().run_backward(test, differences.results(), differences.gradients());
  int64_t measured = 0;
  for (size_t input = 0; input < computed.size(); ++input) {
    if (computed[input])
      measured += differences.judge(input, claims_of(test, differences, input, widened(*computed[input])));
  }
  try_fewer_gradients(test, differences.gradients(), computed);
  return measured;
}

}  // namespace dlop::impl::check

// What an op allows its host to do: split its loops, reuse a buffer, pass strides, and leave out outputs.
#include <cstring>

#include "check/base/text.h"
#include "check/base/worker.h"
#include "check/calls/random.h"
#include "check/judging/probes.h"
#include "check/running/services.h"
#include "rules/layout.h"

namespace dlop::impl::check {
namespace {

// The layout of each input and output, as "'x' transposed, 'y' with gaps".
std::string spell_layouts(const Case& test, const std::vector<Layout>& layouts) {
  constexpr const char* kWords[] = {"",
                                    "transposed",
                                    "channels-last",
                                    "spread over gaps",
                                    "reversed",
                                    "reversed in its first dimension",
                                    "reversed in its last dimension",
                                    "repeated by a first stride of 0",
                                    "repeated by a last stride of 0"};
  const int inputs = static_cast<int>(test.inputs.size());
  std::vector<std::string> parts;
  for (int i = 0; i < std::ssize(layouts); ++i) {
    const bool present = i < inputs ? test.inputs[i].has_value() : test.outputs[i - inputs].has_value();
    if (layouts[i] == Layout::Dense || !present) continue;
    const std::string name = i < inputs ? test.inputs[i]->name
                                        : name_at(test.signature().outputs, i - inputs, test.outputs.size());
    parts.push_back(text("'{}' {}", name, kWords[static_cast<int>(layouts[i])]));
  }
  return "with " + join(parts, " and ");
}

void try_layouts(const Baseline& test, const std::vector<Layout>& layouts, Kind kind = Kind::FalseStrides) {
  const Circumstance strided(spell_layouts(test, layouts), kind);
  test.expect(run(test, {.layouts = layouts}), kind);
}

bool has_rank(const Case& test, size_t least) {
  return std::ranges::any_of(test.inputs, [&](auto& input) { return input && input->shape.size() >= least; });
}

// Broadcasting gives a kernel strides of 0, which need values that repeat.
void try_repeats(const Baseline& test, size_t input, Layout layout) {
  const auto& tensor = test.inputs[input];
  if (!tensor || tensor->format != DLOP_FORMAT_DENSE || tensor->size() == 0 || tensor->shape.empty()) return;
  if (spec_at(test.signature().inputs, input, test.inputs.size()).has(DLOP_PARAM_MUT)) return;
  const bool first = layout == Layout::FirstRepeated;
  const int64_t length = first ? tensor->shape[0] : tensor->shape.back();
  if (length == 1 || (!first && tensor->shape.size() == 1) || test.ranges[input].distinct) return;
  Baseline repeated = test;
  std::vector<char>& bytes = repeated.inputs[input]->bytes;
  const size_t item = bytes.size() / (first ? length : product(tensor->shape));
  for (size_t at = 0; at < bytes.size(); at += item)
    std::memmove(&bytes[at], &bytes[at - at % (item * length)], item);
  try {
    repeated.results = run(repeated);
  } catch (const Refusal&) {
    return;
  }
  std::vector<Layout> layouts(test.inputs.size() + test.outputs.size(), Layout::Dense);
  layouts[input] = layout;
  try_layouts(repeated, layouts);
}

void try_threads(const Baseline& test, const Setup& setup) {
  const bool waived =
      test.checked->waives(Kind::ThreadDependent) || test.checked->waives(Kind::Nondeterministic);
  const Tolerance tolerance = waived ? rounding(test.inputs, test.results) : Tolerance{};
  const char* pause = setup.turns == Turns::Paused ? ", one of which waits midway for the other"
                      : setup.turns == Turns::Colliding
                          ? ", one of which waits as it writes what another writes too"
                          : "";
  const Circumstance split(text("with {} threads and not 1{}", setup.threads, pause), Kind::ThreadDependent);
  if (const auto differs = difference(run(test, setup), test.results, tolerance))
    found(Kind::ThreadDependent, *differs);
}

}  // namespace

void probe_threads(const Baseline& test) {
  try_threads(test, {.threads = 3, .turns = Turns::Reversed});
  if (!was_split()) return;
  Random random(test.seed, 5);
  for (const int steps : {40, 60, 100}) {
    try_threads(test, {.threads = 2,
                       .turns = Turns::Paused,
                       .pause_after = static_cast<int>(random.between(steps, 2 * steps))});
  }
  try_threads(test, {.threads = 3, .turns = Turns::Colliding});
}

void probe_races(const Baseline& test) {
  for (const int threads : {2, 7}) try_threads(test, {.threads = threads});
}

void probe_reuse(const Baseline& test) {
  std::vector<std::string> pairs;
  uint64_t all = 0;
  const auto try_reuse = [&](uint64_t reused, const std::string& words) {
    const Circumstance in_place("with " + words, Kind::FalseReuse);
    test.expect(run(test, {.reused = reused}), Kind::FalseReuse);
  };
  const auto& specs = test.signature().outputs;
  for (size_t i = 0; i < specs.size(); ++i) {
    if (!specs[i].has(DLOP_PARAM_REUSES)) continue;
    const auto& input = test.inputs[test.input_at(specs[i].alias)];
    const auto& output = test.outputs[test.output_at(static_cast<int>(i))];
    if (!input || !output || input->dtype.bits != output->dtype.bits) continue;
    if (product(input->shape) != product(output->dims)) continue;
    all |= uint64_t{1} << i;
    try_reuse(uint64_t{1} << i,
              pairs.emplace_back(text("'{}' in the buffer of '{}'", specs[i].name, input->name)));
  }
  if (pairs.size() > 1) try_reuse(all, join(pairs, " and "));
}

void probe_strides(const Baseline& test) {
  if ((test.checked->op.flags & DLOP_OP_STRIDED) == 0) return;
  constexpr Layout kLayouts[] = {Layout::Gapped, Layout::Dense, Layout::Transposed, Layout::Reversed};
  std::vector<Layout> layouts(test.inputs.size() + test.outputs.size());
  // Each tensor has each layout in turn, and never that of its neighbour. Then all are alike.
  for (size_t turn = 0; turn < std::size(kLayouts); ++turn) {
    for (size_t i = 0; i < layouts.size(); ++i) layouts[i] = kLayouts[(turn + i) % std::size(kLayouts)];
    try_layouts(test, layouts);
  }
  try_layouts(test, std::vector(layouts.size(), test.seed % 2 == 0 ? Layout::Transposed : Layout::Gapped));
  for (const Layout layout : {Layout::FirstReversed, Layout::LastReversed})
    try_layouts(test, std::vector(layouts.size(), layout));
  if (has_rank(test, 3)) {
    // As a framework calls it, and then as a host does whose outputs are row-major.
    std::ranges::fill(layouts, Layout::ChannelsLast);
    try_layouts(test, layouts);
    std::ranges::fill(std::span(layouts).last(test.outputs.size()), Layout::Dense);
    try_layouts(test, layouts);
  }
  for (size_t i = 0; test.made_up && i < test.inputs.size(); ++i) {
    if (places_of(test.signature().inputs, test.inputs.size()).item(i) > 1) continue;
    for (const Layout layout : {Layout::FirstRepeated, Layout::LastRepeated}) try_repeats(test, i, layout);
  }
}

// The host hands such a kernel the dimensions of `...` in the order of their memory.
void probe_order(const Baseline& test) {
  if (!rules::is_elementwise(test.signature()) || !has_rank(test, 2)) return;
  const Layout layout = has_rank(test, 3) ? Layout::ChannelsLast : Layout::Transposed;
  try_layouts(test, std::vector(test.inputs.size() + test.outputs.size(), layout), Kind::FalseBatch);
}

void probe_optional_outputs(const Baseline& test) {
  const auto& specs = test.signature().outputs;
  uint64_t optional = 0;
  for (size_t at = 0; at < test.outputs.size(); ++at) {
    const int i = places_of(specs, test.outputs.size()).index(at);
    optional |= static_cast<uint64_t>(specs[i].has(DLOP_PARAM_OPTIONAL) && test.outputs[at]) << i;
  }
  for (size_t i = 0; i < specs.size(); ++i) {
    const uint64_t one = uint64_t{1} << i;
    if ((optional & one) == 0) continue;
    for (const bool alone : {false, true}) {
      if (alone && std::popcount(optional) <= 2) continue;
      const Circumstance fewer(alone ? text("with no optional output but '{}'", specs[i].name)
                                     : text("without the optional output '{}'", specs[i].name),
                               Kind::FalseOptional);
      test.expect(run(test, {.unwanted = alone ? optional ^ one : one}), Kind::FalseOptional);
    }
  }
}

}  // namespace dlop::impl::check

// Arbitrary elementwise graphs. One that passes validation must give CUDA source whose every statement is an
// assignment from earlier values, whatever its numbers are.
#include <charconv>
#include <cstring>

#include "base/error.h"
#include "expr/cuda_source.h"
#include "harness.h"

namespace {

using namespace dlop::impl;

int operands_of(DlopOpcode opcode) {
  if (opcode <= DLOP_OPCODE_CONSTANT) return 0;
  if (opcode == DLOP_OPCODE_WHERE) return 3;
  return opcode == DLOP_OPCODE_NOT || opcode >= DLOP_OPCODE_NEGATE ? 1 : 2;
}

bool gives_bool(DlopOpcode opcode) { return opcode >= DLOP_OPCODE_LESS && opcode <= DLOP_OPCODE_OR; }

bool takes_bool(DlopOpcode opcode, int operand) {
  return opcode == DLOP_OPCODE_WHERE ? operand == 0 : opcode >= DLOP_OPCODE_NOT && opcode <= DLOP_OPCODE_OR;
}

// The latest node of a type, so that most graphs are sound.
int32_t latest(std::span<const DlopNode> nodes, bool is_bool) {
  int32_t at = static_cast<int32_t>(nodes.size()) - 1;
  while (at >= 0 && (nodes[at].type == DLOP_NODE_BOOL) != is_bool) --at;
  return at;
}

DlopNode choose_node(Choices& choices, std::span<const DlopNode> earlier) {
  DlopNode node{.opcode = choices.mostly(choices.below(DLOP_OPCODE_ERFC + 2))};
  node.type = choices.mostly<DlopNodeType>(gives_bool(node.opcode) ? DLOP_NODE_BOOL : DLOP_NODE_REAL);
  for (int i = 0; i < 3; ++i) {
    const int32_t fitting = i < operands_of(node.opcode) ? latest(earlier, takes_bool(node.opcode, i)) : -1;
    node.operands[i] = choices.mostly(choices.rarely() ? choices.below(40) - 2 : fitting);
  }
  node.index = choices.mostly(choices.below(3));
  if (node.opcode == DLOP_OPCODE_CONSTANT) node.constant = std::bit_cast<double>(choices.bits());
  return node;
}

bool is_sound(const DlopElementwise& function, int32_t at) {
  const DlopNode& node = function.nodes[at];
  if (node.opcode < 0 ||
      std::ranges::any_of(node.operands, [&](int32_t from) { return from < -1 || from >= at; })) {
    return false;
  }
  if (node.opcode > DLOP_OPCODE_ERFC) return true;
  for (int i = 0; i < 3; ++i) {
    const int32_t from = node.operands[i];
    if ((from >= 0) != (i < operands_of(node.opcode))) return false;
    if (from >= 0 && function.nodes[from].type != int{takes_bool(node.opcode, i)}) return false;
  }
  const int32_t count = node.opcode == DLOP_OPCODE_INPUT ? function.num_inputs : function.num_attrs;
  return node.type == int{gives_bool(node.opcode)} &&
         (node.opcode > DLOP_OPCODE_ATTR || (node.index >= 0 && node.index < count));
}

// The rules of plugin/elementwise.h.
bool is_sound(const DlopElementwise& function) {
  const auto within = [](int32_t count, int32_t least, int32_t most) {
    return count >= least && count <= most;
  };
  if (!within(function.num_inputs, 1, 64) || !within(function.num_outputs, 1, 64) ||
      !within(function.num_attrs, 0, 64) || !within(function.num_nodes, 1, DLOP_MAX_NODES) ||
      !function.loop_f32 || !function.loop_f64 || !function.nodes || !function.results) {
    return false;
  }
  for (int32_t i = 0; i < function.num_nodes; ++i) {
    if (!is_sound(function, i)) return false;
  }
  return std::all_of(function.results, function.results + function.num_outputs, [&](int32_t at) {
    return within(at, 0, function.num_nodes - 1) && function.nodes[at].type == DLOP_NODE_REAL;
  });
}

void expect_plain_statements(std::string_view source, int32_t num_nodes) {
  source.remove_prefix(source.find("T* out) {\n") + std::strlen("T* out) {\n"));
  for (int32_t i = 0; i < num_nodes; ++i) {
    const std::string_view line = source.substr(0, source.find('\n'));
    source.remove_prefix(line.size() + 1);
    const std::string target = " v" + std::to_string(i) + " = ";
    expect(line.starts_with("  const ") && line.find(target) != line.npos &&
           line.find(';') == line.size() - 1);
    const std::string_view value = line.substr(line.find(target) + target.size());
    expect(value.find_first_of("\"'\\#{}") == value.npos && !value.ends_with("inf;") &&
           !value.ends_with("nan;"));
    for (size_t at = value.find('v'); at != value.npos; at = value.find('v', at + 1)) {
      int32_t used = 0;
      if (std::from_chars(&value[at + 1], value.end(), used).ec == std::errc()) expect(used >= 0 && used < i);
    }
  }
}

void write_source(const DlopElementwise& function, Choices& choices) {
  expr::KernelVariant variant{choices.among({kF32, kF64, kF16, kBf16}), choices.below(2) == 1};
  for (int i = 0; i < function.num_inputs + function.num_outputs; ++i) {
    const int access = i < function.num_inputs ? 1 + choices.below(3) : choices.below(4);
    variant.tensors.push_back({static_cast<expr::Access>(access), 1 + choices.below(DLOP_MAX_RANK)});
  }
  const bool known = std::ranges::all_of(
      expr::nodes_of(function), [](const DlopNode& node) { return node.opcode <= DLOP_OPCODE_ERFC; });
  try {
    expect_plain_statements(expr::cuda_source(function, variant), function.num_nodes);
    expect(known);
  } catch (const Error& error) {
    expect(!known && error.status() == DLOP_UNSUPPORTED);
  }
}

}  // namespace

void fuzz(std::span<const uint8_t> input) {
  Choices choices(input);
  std::vector<DlopNode> nodes(1 + choices.below(32));
  for (size_t i = 0; i < nodes.size(); ++i) nodes[i] = choose_node(choices, std::span(nodes).first(i));
  std::vector<int32_t> results(choices.among({1, 2, 0, 64, 65}), latest(nodes, false));
  if (!results.empty())
    results.back() = choices.mostly(choices.rarely() ? choices.below(40) : results.back());

  const DlopTileLoop loop = [](void*, const void* const*, void* const*, const double*,
                               int64_t) -> DlopStatus { return DLOP_OK; };
  const DlopElementwise function{
      sizeof function,
      choices.mostly(loop),
      choices.mostly(loop),
      nullptr,
      choices.mostly(nodes.data()),
      choices.mostly(results.data()),
      choices.rarely() ? choices.among({0, -1, DLOP_MAX_NODES + 1}) : static_cast<int32_t>(nodes.size()),
      choices.mostly(choices.among({3, 1, 64})),
      static_cast<int32_t>(results.size()),
      choices.mostly(choices.among({3, 0, 64}))};
  try {
    expr::validated(&function);
  } catch (const Error& error) {
    return expect(!is_sound(function) && error.status() == DLOP_INVALID_ARGUMENT);
  }
  expect(is_sound(function) && expr::cost_of(function) > 0);
  write_source(function, choices);
}

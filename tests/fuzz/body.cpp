// Arbitrary bodies. One that loads must have derivatives that load too, and must run within its tensors.
#include <dlop/plugin/body.h>

#include <deque>

#include "base/dtype.h"
#include "base/layout.h"
#include "harness.h"

namespace {

using namespace dlop::impl;

constexpr const char* kSignature = "f(x: f32[..., D], w: f32[D], i: i32[...], k: int = 2) -> (y: f32[...])";

// It mostly takes operands of the right type, and ends in a scalar.
std::vector<DlopNode> choose_nodes(Choices& choices) {
  std::vector<DlopNode> nodes;
  const auto add = [&](DlopOpcode opcode, int32_t a, int32_t b = -1, int32_t c = -1, int32_t index = 0) {
    nodes.push_back({opcode,
                     opcode == DLOP_OPCODE_LESS ? DLOP_NODE_BOOL : DLOP_NODE_REAL,
                     {a, b, c},
                     index,
                     choices.among({1.0, 0.0, 2.0, -1.0, 0.5, 1e18})});
    return static_cast<int32_t>(nodes.size() - 1);
  };
  const auto leaf = [&](DlopOpcode opcode, int32_t index) { return add(opcode, -1, -1, -1, index); };
  std::vector rows{leaf(DLOP_OPCODE_INPUT, 0), leaf(DLOP_OPCODE_INPUT, 1)},
      scalars{leaf(DLOP_OPCODE_INPUT, 2)};
  std::vector sizes{leaf(DLOP_OPCODE_ATTR, 0), leaf(DLOP_OPCODE_CONSTANT, 0), leaf(DLOP_OPCODE_CONSTANT, 0)};
  const auto one_of = [&](const std::vector<int32_t>& known) {
    return choices.rarely() ? choices.below(static_cast<int>(nodes.size()))
                            : known[known.size() - 1 - choices.below(static_cast<int>(known.size()))];
  };
  for (int steps = choices.below(12); steps > 0; --steps) {
    const int32_t row = one_of(rows), other = one_of(rows), scalar = one_of(scalars);
    const int32_t start = one_of(sizes), step = one_of(sizes), size = one_of(sizes);
    switch (choices.below(9)) {
      case 0:
        sizes.push_back(add(DLOP_OPCODE_LENGTH, row));
        break;
      case 1:
        scalars.push_back(add(choices.among({DLOP_OPCODE_SUM, DLOP_OPCODE_MAX}), row));
        break;
      case 2:
        scalars.push_back(add(DLOP_OPCODE_INDEX, row, scalar));
        break;
      case 3:
        rows.push_back(add(DLOP_OPCODE_FILL, scalar, size));
        break;
      case 4:
        rows.push_back(add(DLOP_OPCODE_SLICE, row, add(DLOP_OPCODE_RANGE, start, step, size)));
        break;
      case 5:
        rows.push_back(add(DLOP_OPCODE_WHERE, add(DLOP_OPCODE_LESS, row, scalar), row, other));
        break;
      case 6:
        rows.push_back(add(DLOP_OPCODE_OWN_VJP, row, add(DLOP_OPCODE_SEED, row),
                           add(DLOP_OPCODE_PULL, other, row, scalar)));
        break;
      default:
        rows.push_back(
            add(choices.among<DlopOpcode>({DLOP_OPCODE_CONCAT, DLOP_OPCODE_MULTIPLY, DLOP_OPCODE_TIE}), row,
                other));
    }
  }
  add(DLOP_OPCODE_ADD, add(DLOP_OPCODE_SUM, rows.back()), scalars.back());
  return nodes;
}

// Every float tensor of `op` is a row of `length` or a scalar, for two entries.
void run(const DlopOp& op, int64_t length, Choices& choices) {
  std::deque<std::vector<int32_t>> memory;
  std::deque<View> views;
  std::deque<DlopTensor> tensors;
  std::vector<const DlopTensor*> inputs;
  for (const DlopParam* param : std::span(op.inputs, op.num_inputs)) {
    std::vector<int64_t> shape((param->flags & DLOP_PARAM_BATCHED) != 0, 2);
    shape.resize(shape.size() + param->rank, length);
    View& view = views.emplace_back(nullptr, DLDevice{kDLCPU, 0}, param->dtypes[0], shape);
    view.data =
        memory.emplace_back(element_count(view), view.dtype == kI32 ? choices.below(9) - 4 : 0x3f000000)
            .data();
    inputs.push_back(&tensors.emplace_back(DlopTensor{.struct_size = sizeof(DlopTensor), .dl = view}));
  }
  const Call call = bind(op, choices);
  DlopArguments arguments{
      .struct_size = sizeof arguments, .inputs = inputs.data(), .num_inputs = op.num_inputs};
  Outputs outputs;
  outputs.serve(arguments);
  if (call) refusal(dlop_run(call.get(), &arguments));
}

}  // namespace

void fuzz(std::span<const uint8_t> input) {
  Choices choices(input);
  const std::vector<DlopNode> nodes = choose_nodes(choices);
  const auto size = static_cast<int32_t>(nodes.size()), result = choices.mostly(size - 1);
  const DlopBody body{sizeof body, nodes.data(), &result, size, 3, 1, 1};
  const auto library = load_entry([&](DlopRegistrar* registrar) {
    const DlopLibraryDef own{sizeof own, 1, "fuzzed"};
    const DlopExtension extension{DLOP_BODY, DLOP_BODY_VERSION, &body};
    const DlopOpDef op{
        .struct_size = sizeof op, .signature = kSignature, .num_extensions = 1, .extensions = &extension};
    registrar->define_library(registrar, &own);
    return registrar->define_op(registrar, &op);
  });
  if (!library) return;
  const Library twin("twin", twin_ops(library->find("f_backward")));
  expect(library->num_ops == 2 && twin.num_ops == 3);
  const int64_t length = choices.among({4, 0, 1, 19});
  for (const DlopLibrary* each :
       {static_cast<const DlopLibrary*>(library.get()), static_cast<const DlopLibrary*>(&twin)}) {
    for (const DlopOp* op : std::span(each->ops, each->num_ops)) run(*op, length, choices);
  }
}

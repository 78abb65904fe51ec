// The input is a line of signatures, with ';' between them, and then choices. Those that load are bound,
// asked for shapes in numbers and in symbols, which must agree, and run.
#include <deque>
#include <sstream>

#include "harness.h"

namespace {

constexpr int64_t kMost = int64_t{1} << 62;

using Sizes = std::vector<int64_t>;

struct Input {
  Sizes sizes;
  DLDataType dtype;
  DlopFormat format;
  bool absent;
};

std::vector<Input> choose_inputs(const DlopOp& op, Choices& choices) {
  std::vector<Input> inputs;
  const int length = choices.among({2, 1, 0, 3, 10});
  for (const DlopParam* param : std::span(op.inputs, op.num_inputs)) {
    for (int left = (param->flags & DLOP_PARAM_VARIADIC) != 0 ? length : 1; left > 0; --left) {
      int rank = param->rank < 0 ? choices.among({2, 1, 0, 3, 4}) : param->rank;
      if ((param->flags & DLOP_PARAM_BATCHED) != 0) rank += choices.below(3);
      Sizes sizes(choices.rarely() ? choices.below(DLOP_MAX_RANK + 2) : rank);
      for (int64_t& size : sizes) size = std::max(choices.size(), -kMost);
      const bool absent =
          (param->flags & DLOP_PARAM_OPTIONAL) != 0 ? choices.below(2) == 1 : choices.rarely();
      inputs.push_back({sizes, choices.dtype({param->dtypes, static_cast<size_t>(param->num_dtypes)}),
                        param->format, absent});
    }
  }
  return inputs;
}

std::optional<int64_t> apply(DlopDimOp op, __int128 a, __int128 b) {
  if ((op == DLOP_DIM_DIVIDE || op == DLOP_DIM_MODULO) && b == 0) return std::nullopt;
  const __int128 rest = b == 0 ? 0 : (a % b + b) % b;
  const __int128 results[] = {a,     a + b,          a - b,          a * b,  b == 0 ? 0 : (a - rest) / b,
                              rest,  std::min(a, b), std::max(a, b), a == b, a != b,
                              a < b, a <= b};
  if (results[op] > kMost || results[op] < -kMost) return std::nullopt;
  return results[op];
}

// The outputs' shapes once the symbols have their `values`, or nothing if the call cannot be made.
std::optional<std::vector<Sizes>> infer(DlopBoundCall* call, const std::vector<Input>& inputs, Sizes values) {
  std::vector<DlopShape> shapes;
  shapes.reserve(inputs.size());
  for (const Input& input : inputs) {
    shapes.push_back(
        {input.sizes.data(), input.absent ? -1 : static_cast<int32_t>(input.sizes.size()), input.dtype});
  }
  const DlopInferred* inferred = nullptr;
  if (refusal(dlop_infer(call, shapes.data(), std::ssize(shapes), std::ssize(values), &inferred))) return {};

  const auto value = [&](DlopDim dim) {
    return DLOP_DIM_IS_NUMBER(dim) ? dim : values.at(DLOP_DIM_SYMBOL_NUMBER(dim));
  };
  for (const DlopDimNode& node : std::span(inferred->nodes, inferred->num_nodes)) {
    const auto result = apply(node.op, value(node.a), value(node.b));
    if (!result) return {};
    values.push_back(*result);
  }
  if (std::ranges::count(std::span(inferred->conditions, inferred->num_conditions), 0, value) > 0) return {};
  std::vector<Sizes> outputs;
  for (const DlopShape& shape : std::span(inferred->outputs, inferred->num_outputs)) {
    Sizes& sizes = outputs.emplace_back(shape.ndim < 0, -1);
    for (int i = 0; i < shape.ndim; ++i) {
      sizes.push_back(value(shape.dims[i]));
      expect(sizes.back() >= 0);
    }
  }
  return outputs;
}

// Puts symbols in place of some sizes, and returns their values. A symbol is taken not to be 1.
Sizes hide_sizes(std::vector<Input>& inputs, Choices& choices) {
  Sizes values;
  for (Input& input : inputs) {
    for (int64_t& size : input.sizes) {
      const int how = choices.below(3);
      if (how == 2 || size == 1 || size < 0 || size > kMost) continue;
      const int64_t number = how == 0 ? std::ranges::find(values, size) - values.begin() : std::ssize(values);
      if (number == std::ssize(values)) values.push_back(size);
      size = DLOP_DIM_SYMBOL(number);
    }
  }
  return values;
}

// An input of zeros. A sparse one has no entries.
struct Zeros : DlopTensor {
  static constexpr int64_t kMostElements = 256;

  explicit Zeros(const Input& input)
      : DlopTensor{.struct_size = sizeof(DlopTensor), .format = input.format}, sizes(input.sizes) {
    dl = {nullptr, {kDLCPU, 0}, static_cast<int32_t>(sizes.size()), input.dtype, sizes.data()};
    const bool csr = format == DLOP_FORMAT_CSR;
    const auto count = csr ? sizes[0] + 1 : count_up_to(dl, kMostElements);
    fits = count && *count <= kMostElements;
    if (!fits) return;
    memory.resize(*count * (csr ? 8 : dl.dtype.bits / 8));
    dl.data = memory.data();
    if (format == DLOP_FORMAT_DENSE) return;
    part_sizes = sizes;
    part_sizes[0] = 0;
    if (csr) part_sizes[1] = *count;
    parts[0] = {nullptr, dl.device, csr ? 1 : dl.ndim, dl.dtype, part_sizes.data()};
    parts[1] = {nullptr, dl.device, 1, {kDLInt, 64, 1}, part_sizes.data()};
    parts[2] = {memory.data(), dl.device, 1, {kDLInt, 64, 1}, part_sizes.data() + 1};
    values = &parts[0];
    indices = &parts[1];
    indptr = csr ? &parts[2] : nullptr;
  }

  Sizes sizes;
  Sizes part_sizes;
  std::vector<char> memory;
  DLTensor parts[3]{};
  bool fits = false;
};

void run(DlopBoundCall* call, const std::vector<Input>& inputs, Choices& choices) {
  std::deque<Zeros> tensors;
  std::vector<const DlopTensor*> list;
  for (const Input& input : inputs) {
    list.push_back(input.absent ? nullptr : &tensors.emplace_back(input));
    if (!input.absent && !tensors.back().fits) return;
  }
  Outputs outputs;
  DlopArguments forward{.struct_size = sizeof forward, .inputs = list.data()};
  forward.num_inputs = static_cast<int32_t>(list.size());
  forward.unwanted = choices.below(8);
  outputs.serve(forward);
  if (refusal(dlop_run(call, &forward))) return;

  const DlopResult result = *dlop_result(call);
  forward.outputs = result.outputs;
  forward.num_outputs = result.num_outputs;
  DlopArguments gradients{.struct_size = sizeof gradients, .inputs = result.outputs};
  gradients.num_inputs = choices.below(result.num_outputs + 1);
  gradients.unwanted = choices.below(8);
  outputs.serve(gradients);
  refusal(dlop_run_backward(call, &forward, &gradients));
}

}  // namespace

void fuzz(std::span<const uint8_t> input) {
  const auto end_of_line = std::ranges::find(input, '\n');
  std::istringstream line(std::string(input.begin(), end_of_line));
  Choices choices({end_of_line + (end_of_line == input.end() ? 0 : 1), input.end()});
  std::vector<std::string> signatures;
  for (std::string text; std::getline(line, text, ';');) signatures.push_back(text);

  const ProbeLibrary library(signatures, choices.among<uint32_t>({0, DLOP_OP_STRIDED}));
  if (library.ops().empty()) return;
  const DlopOp& op = *library.ops()[0];
  const Call call = bind(op, choices);
  for (int round = 0; call && round < 3 && (round == 0 || !choices.done()); ++round) {
    const std::vector<Input> inputs = choose_inputs(op, choices);
    std::vector<Input> symbolic = inputs;
    const Sizes values = hide_sizes(symbolic, choices);
    const auto outputs = infer(call.get(), inputs, {});
    expect(outputs == infer(call.get(), symbolic, values));
    if (outputs) run(call.get(), inputs, choices);
  }
}

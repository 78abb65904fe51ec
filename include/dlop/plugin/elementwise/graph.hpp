// Turns a function into constant graphs: its own, and that of its vector-Jacobian product.
// IWYU pragma: private, include <dlop/elementwise.hpp>
#ifndef DLOP_PLUGIN_ELEMENTWISE_GRAPH_HPP_
#define DLOP_PLUGIN_ELEMENTWISE_GRAPH_HPP_

#include <dlop/plugin/elementwise/derivative.hpp>
#include <type_traits>
#include <utility>

namespace dlop::detail {

template <int Count>
using Indices = std::make_integer_sequence<int, Count>;
template <int... Items>
using Each = std::integer_sequence<int, Items...>;

template <int Position, int Inputs>
using ParameterAt = std::conditional_t<(Position < Inputs), Value, Attribute>;

template <class Function, int Inputs, int... Positions>
constexpr bool takes(Each<Positions...>) {
  return std::is_invocable_v<Function, ParameterAt<Positions, Inputs>...>;
}

struct Arity {
  int inputs;
  int attrs;
};

// A generic lambda does not tell its parameters, so try each count, and then each place for the attributes.
template <class Function, int Count = 1, int Inputs = Count>
constexpr Arity arity_of() {
  if constexpr (Count > 2 * kMaxParameters) {
    return {0, 0};
  } else if constexpr (takes<Function, Inputs>(Indices<Count>())) {
    return {Inputs, Count - Inputs};
  } else if constexpr (Inputs > 1 && takes<Function, 1>(Indices<Count>())) {
    return arity_of<Function, Count, Inputs - 1>();
  } else {
    return arity_of<Function, Count + 1>();
  }
}

// A function's steps, which start with its inputs and then its attributes.
struct Trace {
  Tape tape;
  int32_t results[2 * kMaxParameters];
  int32_t inputs;
  int32_t attrs;
  int32_t outputs;

  constexpr Term leaf(DlopOpcode opcode, int32_t index) {
    return {&tape, tape.add({opcode, DLOP_NODE_REAL, {-1, -1, -1}, index, 0})};
  }
};

constexpr Values<1> as_values(Value result) { return {result}; }
template <int Count>
constexpr Values<Count> as_values(const Values<Count>& results) {
  static_assert(Count <= kMaxParameters, "dlop: an elementwise function has at most 64 results");
  return results;
}

template <const auto& Function>
struct Lambda {
  static constexpr Arity kArity = arity_of<decltype(Function)>();
  static_assert(kArity.inputs > 0,
                "dlop: an elementwise function takes its inputs as `auto` or dlop::Value, and then its "
                "attributes as dlop::Attribute");
  static constexpr int kParameters = kArity.inputs + kArity.attrs;

  template <int... Positions>
  static constexpr auto call(Tape& tape, const int32_t* nodes, Each<Positions...>) {
    return as_values(Function(ParameterAt<Positions, kArity.inputs>(Term{&tape, nodes[Positions]})...));
  }

  // Records the function on the nodes of its arguments, and replaces the first of those with its results.
  static constexpr void record(Tape& tape, int32_t* nodes) {
    for (const Value& result : call(tape, nodes, Indices<kParameters>()).items_)
      *nodes++ = result.term_.on(tape);
  }

  static constexpr int kOutputs =
      sizeof(call(std::declval<Tape&>(), nullptr, Indices<kParameters>()).items_) / sizeof(Value);
};

template <class Function, class Vjp>
constexpr void check_vjp() {
  static_assert(Vjp::kArity.inputs == Function::kArity.inputs + Function::kOutputs &&
                    Vjp::kArity.attrs == Function::kArity.attrs && Vjp::kOutputs == Function::kArity.inputs,
                "dlop: a vjp takes the inputs, each output's gradient and the attributes, and returns each "
                "input's gradient");
}

template <class Function, class Vjp>
constexpr auto record_override(const Values<Function::kParameters>& arguments) {
  check_vjp<Function, Vjp>();
  Tape* tape = nullptr;
  for (const Value& argument : arguments.items_) {
    if (argument.term_.tape) tape = static_cast<Tape*>(argument.term_.tape);
  }
  if (!tape) a_dlop_function_needs_an_input_among_its_arguments_so_write_this_constant_as_a_number();
  int32_t nodes[2 * kMaxParameters] = {};
  const auto copy = [&](DlopOpcode opcode, int count) {
    for (int i = 0; i < count; ++i) {
      nodes[i] = tape->add({opcode, DLOP_NODE_REAL, {nodes[i], -1, -1}, tape->num_overrides, 0});
    }
    return nodes[0];
  };
  for (int i = 0; i < Function::kParameters; ++i) nodes[i] = arguments[i].term_.on(*tape);
  const int32_t first_argument = copy(kCopy, Function::kParameters);
  Function::record(*tape, nodes);
  const int32_t first_result = copy(kOverridden, Function::kOutputs);
  if (tape->num_overrides == kMaxOverrides) the_elementwise_function_has_too_many_steps();
  tape->overrides[tape->num_overrides++] = {
      Vjp::record,       first_argument, first_result, Function::kArity.inputs, Function::kArity.attrs,
      Function::kOutputs};
  Values<Function::kOutputs> results;
  for (int i = 0; i < Function::kOutputs; ++i) results.items_[i] = Value(Term{tape, nodes[i]});
  return results;
}

template <class Function>
struct Traced {
  static constexpr Trace run() {
    Trace trace{{}, {}, Function::kArity.inputs, Function::kArity.attrs, Function::kOutputs};
    for (int i = 0; i < trace.inputs; ++i) trace.results[i] = trace.leaf(DLOP_OPCODE_INPUT, i).node;
    for (int i = 0; i < trace.attrs; ++i)
      trace.results[trace.inputs + i] = trace.leaf(DLOP_OPCODE_ATTR, i).node;
    Function::record(trace.tape, trace.results);
    return trace;
  }
  static constexpr Trace kTrace = run();
};

// Takes the inputs and then the outputs' gradients, and gives the inputs' gradients.
template <class Forward>
struct Derived {
  static constexpr Trace derive() {
    Trace trace = Forward::kTrace;
    Gradients<Forward::kTrace.tape.size> gradients(trace.tape);
    for (int i = 0; i < trace.outputs; ++i) {
      gradients.seed(trace.results[i], Value(trace.leaf(DLOP_OPCODE_INPUT, trace.inputs++)),
                     trace.outputs > 1);
    }
    gradients.propagate(Forward::kTrace.tape.size);
    trace.outputs = Forward::kTrace.inputs;
    for (int i = 0; i < trace.outputs; ++i) trace.results[i] = gradients.of(i).term_.on(trace.tape);
    return trace;
  }
  static constexpr Trace kTrace = derive();
};

// The nodes are each input, each attribute, the constants, and then the steps, which have operands.
template <int32_t Capacity>
struct Graph {
  DlopNode nodes[Capacity];
  int32_t results[kMaxParameters];
  int32_t first_step;
  int32_t size;
};

// The operand whose value a node merely has, or -1.
constexpr int32_t copied_by(const Tape& tape, const DlopNode& node) {
  if (node.opcode < 0 || node.opcode == DLOP_OPCODE_TIE) return node.operands[0];
  if (node.opcode >= kNumOpcodes) an_elementwise_function_cannot_use_the_functions_of_rows();
  if (node.opcode != DLOP_OPCODE_WHERE) return -1;
  const DlopNode& then = tape.nodes[node.operands[1]];
  return then.opcode == DLOP_OPCODE_TIE && then.operands[0] == node.operands[2] ? node.operands[2] : -1;
}

// Only the constants and steps that the results need.
template <int32_t Size>
constexpr Graph<Size> prune(const Trace& trace) {
  bool needed[Size] = {};
  for (int i = 0; i < trace.outputs; ++i) needed[trace.results[i]] = true;
  for (int32_t i = Size - 1; i >= 0; --i) {
    if (!needed[i]) continue;
    const int32_t copied = copied_by(trace.tape, trace.tape.nodes[i]);
    for (const int32_t operand : trace.tape.nodes[i].operands) {
      if (operand >= 0 && (copied < 0 || operand == copied)) needed[operand] = true;
    }
  }
  Graph<Size> graph{};
  int32_t moved[Size] = {};
  graph.size = trace.inputs + trace.attrs;
  for (int32_t i = 0; i < Size; ++i) {
    const DlopNode& node = trace.tape.nodes[i];
    const bool is_constant = node.opcode == DLOP_OPCODE_CONSTANT;
    if (node.operands[0] >= 0 || (is_constant && !needed[i])) continue;
    moved[i] = is_constant ? graph.size++ : node.index + (node.opcode == DLOP_OPCODE_ATTR ? trace.inputs : 0);
    graph.nodes[moved[i]] = node;
  }
  graph.first_step = graph.size;
  for (int32_t i = 0; i < Size; ++i) {
    if (!needed[i] || trace.tape.nodes[i].operands[0] < 0) continue;
    DlopNode node = trace.tape.nodes[i];
    const int32_t copied = copied_by(trace.tape, node);
    for (int32_t& operand : node.operands) operand = operand < 0 ? -1 : moved[operand];
    moved[i] = copied >= 0 ? moved[copied] : graph.size;
    if (copied < 0) graph.nodes[graph.size++] = node;
  }
  for (int i = 0; i < trace.outputs; ++i) graph.results[i] = moved[trace.results[i]];
  return graph;
}

// `Source` is a Traced or a Derived.
template <class Source>
struct Program {
  static constexpr int kInputs = Source::kTrace.inputs;
  static constexpr int kOutputs = Source::kTrace.outputs;
  static constexpr int kAttrs = Source::kTrace.attrs;
  static constexpr auto kGraph = prune<Source::kTrace.tape.size>(Source::kTrace);
};

// An operand that the opcode lacks is the first again.
template <class Program, int Index>
struct NodeOf {
  static constexpr DlopNode kNode = Program::kGraph.nodes[Index];
  static constexpr DlopOpcode kOpcode = kNode.opcode;
  static constexpr double kConstant = kNode.constant;
  static constexpr int kA = kNode.operands[0];
  static constexpr int kB = kNode.operands[1] < 0 ? kA : kNode.operands[1];
  static constexpr int kC = kNode.operands[2] < 0 ? kA : kNode.operands[2];
};

}  // namespace dlop::detail

#endif  // DLOP_PLUGIN_ELEMENTWISE_GRAPH_HPP_

// Turns a function into constant graphs: its own, and that of its vector-Jacobian product.
#ifndef DLOP_PLUGIN_ELEMENTWISE_GRAPH_HPP_
#define DLOP_PLUGIN_ELEMENTWISE_GRAPH_HPP_

#include <dlop/plugin/elementwise/derivative.hpp>
#include <type_traits>
#include <utility>

namespace dlop::detail {

inline constexpr int kMaxParameters = 64;

template <int Count>
using Indices = std::make_integer_sequence<int, Count>;

template <int Position, int Inputs>
using ParameterAt = std::conditional_t<(Position < Inputs), Value, Attribute>;

template <class Function, int Inputs, int... Positions>
constexpr bool takes(std::integer_sequence<int, Positions...>) {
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
  int32_t results[kMaxParameters];
  int32_t inputs;
  int32_t attrs;
  int32_t outputs;

  constexpr Term leaf(DlopOpcode opcode, int32_t index) {
    return {&tape, tape.add({opcode, DLOP_NODE_REAL, {-1, -1, -1}, index, 0})};
  }
  constexpr void finish(Value result) { results[outputs++] = result.term.on(tape); }
  template <int Count>
  constexpr void finish(const Values<Count>& several) {
    static_assert(Count <= kMaxParameters, "dlop: an elementwise function has at most 64 results");
    for (const Value& result : several.items) finish(result);
  }
};

template <int Inputs, class Function, int... Positions>
constexpr Trace trace_with(const Function& function, std::integer_sequence<int, Positions...>) {
  Trace trace{};
  trace.inputs = Inputs;
  trace.attrs = int{sizeof...(Positions)} - Inputs;
  for (int i = 0; i < trace.inputs; ++i) trace.leaf(DLOP_OPCODE_INPUT, i);
  for (int i = 0; i < trace.attrs; ++i) trace.leaf(DLOP_OPCODE_ATTR, i);
  trace.finish(function(ParameterAt<Positions, Inputs>(Term{&trace.tape, Positions})...));
  return trace;
}

template <const auto& Function>
struct Traced {
  static constexpr Arity kArity = arity_of<decltype(Function)>();
  static_assert(kArity.inputs > 0,
                "dlop: an elementwise function takes its inputs as `auto` or dlop::Value, and then its "
                "attributes as dlop::Attribute");
  static constexpr Trace kTrace =
      trace_with<kArity.inputs>(Function, Indices<kArity.inputs + kArity.attrs>());
};

// Takes the inputs and then the outputs' gradients, and gives the inputs' gradients.
template <class Forward>
struct Derived {
  static constexpr Trace derive() {
    Trace trace = Forward::kTrace;
    Gradients<Forward::kTrace.tape.size> gradients(trace.tape);
    for (int i = 0; i < trace.outputs; ++i) {
      gradients.seed(trace.results[i], Value(trace.leaf(DLOP_OPCODE_INPUT, trace.inputs++)));
    }
    gradients.propagate();
    trace.outputs = 0;
    for (int i = 0; i < Forward::kTrace.inputs; ++i) trace.finish(gradients.of(i));
    return trace;
  }
  static constexpr Trace kTrace = derive();
};

template <int32_t Capacity>
struct Graph {
  DlopNode nodes[Capacity];
  int32_t results[kMaxParameters];
  int32_t size;
};

// Only the nodes that the results need.
template <int32_t Size>
constexpr Graph<Size> prune(const Trace& trace) {
  bool needed[Size] = {};
  for (int i = 0; i < trace.outputs; ++i) needed[trace.results[i]] = true;
  for (int32_t i = Size - 1; i >= 0; --i) {
    for (const int32_t operand : trace.tape.nodes[i].operands) {
      if (needed[i] && operand >= 0) needed[operand] = true;
    }
  }
  Graph<Size> graph{};
  int32_t moved[Size] = {};
  for (int32_t i = 0; i < Size; ++i) {
    if (!needed[i]) continue;
    DlopNode node = trace.tape.nodes[i];
    for (int32_t& operand : node.operands) operand = operand < 0 ? -1 : moved[operand];
    moved[i] = graph.size;
    graph.nodes[graph.size++] = node;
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

}  // namespace dlop::detail

#endif  // DLOP_PLUGIN_ELEMENTWISE_GRAPH_HPP_

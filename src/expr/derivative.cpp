#include "expr/derivative.h"

#include <algorithm>
#include <dlop/plugin/elementwise/derivative.hpp>

namespace dlop::impl::expr {
namespace {

using detail::Gradient, detail::kAlways, detail::Zero;

// Adds to the elementwise rules those that move gradients between rows and scalars.
class RowGradients : public detail::Backpropagation<RowGradients> {
 public:
  // Of `results`, with respect to the inputs `sources`.
  RowGradients(Graph& graph, std::span<const Id> sources, std::span<const Id> results)
      : Backpropagation(graph), graph_(graph), varies_(graph.size()), sums_(graph.size()) {
    for (const Id source : sources) varies_[source] = true;
    for (Id at = 0; at < graph.size(); ++at) {
      const Node& each = graph[at];
      if (!has_slope(each) || each.opcode == DLOP_OPCODE_INPUT) continue;
      const bool only_first = each.opcode == kTake || each.opcode == kChecked;
      varies_[at] = std::ranges::any_of(std::span(each.operands).first(only_first ? 1 : 3),
                                        [&](Id operand) { return operand != kNone && varies_[operand]; });
      if (varies_[at] && each.opcode == DLOP_OPCODE_MAX) varies_[at] = !ignores_shifts(graph, at, results);
    }
  }

  void run() { propagate(static_cast<Id>(sums_.size())); }

 private:
  friend Backpropagation;

  Node node(Id at) const { return graph_[at]; }
  bool varies(Id at) const { return varies_[at]; }
  Gradient& sum(Id at) { return sums_[at]; }

  bool has_row_condition(const Gradient& gradient) const {
    return gradient.when != kAlways && graph_[gradient.when].is_row();
  }

  // The gradient that a linear `move` of rows makes, which reaches only where `move` of its condition does.
  template <typename Move>
  Gradient moved(const Gradient& gradient, Id target, bool leaves_gaps, Move move) {
    const bool by_element = has_row_condition(gradient);
    if (!by_element && (!leaves_gaps || graph_[target].opcode == DLOP_OPCODE_INPUT))
      return with(gradient, move(value(gradient.node)));
    Gradient result{graph_.id(move(settled(gradient))), kAlways, gradient.zero, true};
    if (graph_[target].opcode == DLOP_OPCODE_INPUT) return result;
    const Value reach = gradient.when == kAlways ? 1 : where(condition(gradient.when), 1, 0);
    result.when =
        (move(value(graph_.stretched(graph_.id(reach), graph_[gradient.node].length))) > 0).term_.node;
    return result;
  }

  Gradient fitted(Gradient gradient, Id target) {
    gradient.node = graph_.stretched(gradient.node, graph_[target].length);
    if (graph_[target].is_row() || !graph_[gradient.node].is_row()) return gradient;
    return moved(gradient, target, false, [](Value row) { return dlop::sum(row); });
  }

  void add_part(Id target, const Gradient& gradient, Id range) {
    const auto part = [&](Value row) { return value(graph_.make(DLOP_OPCODE_SLICE, graph_.id(row), range)); };
    if (varies_[target]) add(target, moved(gradient, target, false, part));
  }

  Id range(Id start, Id length) { return graph_.make(DLOP_OPCODE_RANGE, start, graph_.constant(1), length); }

  // A row over a scalar. The scalar's gradient needs no quotient, so it is summed in an earlier pass.
  void pass_through_quotient(Id a, Id b, Gradient gradient) {
    const Value g = value(gradient.node);
    const auto guarded = [&](Value of, Value share) {
      return gradient.zero == Zero::kUnused ? zero_with(of, share) : share;
    };
    if (varies_[a]) add(a, with(gradient, guarded(g, g * (1 / value(b)))));
    if (!varies_[b]) return;
    Gradient total = fitted(with(gradient, guarded(g, g * value(a))), b);
    total.zero = std::max(total.zero, Zero::kSaturated);
    add(b, with(total, guarded(value(total.node), -(value(total.node) / value(b)) / value(b))));
  }

  void pass_through_own_vjp(Id seed, Id pull, const Gradient& gradient) {
    std::vector<Id> copies(graph_.size(), kNone);
    copies[seed] = gradient.node;
    for (; graph_[pull].opcode == DLOP_OPCODE_PULL; pull = graph_[pull].operands[2]) {
      const auto [argument, share, next] = std::to_array(graph_[pull].operands);
      copies.resize(graph_.size(), kNone);
      graph_.copy(graph_, {&share, 1}, copies);
      add(argument, with(gradient, value(graph_.stretched(copies[share], graph_[gradient.node].length))));
    }
  }

  bool pass_on_own(Id at) {
    const Gradient gradient = sums_[at];
    if (gradient.node == kNone) return true;
    const Node own = graph_[at];
    const auto [a, b, c] = own.operands;
    switch (own.opcode) {
      case DLOP_OPCODE_SUM:
      case DLOP_OPCODE_FILL:
      case kChecked:
        add(a, gradient);
        return true;
      case DLOP_OPCODE_MAX: {
        const Condition is_greatest = value(a) == value(at) || isnan(value(at));
        const Value share = value(gradient.node) / dlop::sum(where(is_greatest, 1, 0));
        add(a, only_if(with(gradient, share), is_greatest));
        return true;
      }
      case kTake:
        add(a, only_if(gradient, value(range(graph_.constant(0), graph_[a].length)) == value(b)));
        return true;
      case DLOP_OPCODE_SLICE: {
        const auto placed = [&](Value row) {
          return value(graph_.make(kPlace, graph_.id(row), own.operands[1], graph_[own.operands[0]].length));
        };
        add(a, moved(gradient, a, true, placed));
        return true;
      }
      case kPlace:
        add_part(a, gradient, b);
        return true;
      case DLOP_OPCODE_CONCAT:
        add_part(a, gradient, range(graph_.constant(0), graph_[a].length));
        add_part(b, gradient, range(graph_[a].length, graph_[b].length));
        return true;
      case DLOP_OPCODE_OWN_VJP:
        pass_through_own_vjp(b, c, gradient);
        return true;
      case DLOP_OPCODE_DIVIDE:
        if (!own.is_row() || graph_[b].is_row() || graph_[b].opcode == DLOP_OPCODE_CONSTANT) return false;
        pass_through_quotient(a, b, gradient);
        return true;
      default:
        return own.opcode == DLOP_OPCODE_SEED || own.opcode == DLOP_OPCODE_PULL;
    }
  }

  Graph& graph_;
  std::vector<bool> varies_;
  std::vector<Gradient> sums_;
};

std::vector<Tensor> floats_among(const std::vector<Tensor>& tensors) {
  std::vector<Tensor> floats;
  std::ranges::copy_if(tensors, std::back_inserter(floats), &Tensor::is_float);
  return floats;
}

// Adds an input with the shape of each of these.
std::vector<Id> add_inputs_like(Body& body, std::vector<Tensor> models, const char* prefix) {
  std::vector<Id> nodes;
  for (Tensor& each : models) {
    each.name = prefix + each.name;
    each.is_summed = false;
    each.node =
        body.graph.input(static_cast<int32_t>(body.inputs.size()), body.graph[each.node].length, true);
    body.inputs.push_back(each);
    nodes.push_back(each.node);
  }
  return nodes;
}

std::vector<Id> nodes_of(std::span<const Tensor> tensors) {
  std::vector<Id> nodes;
  std::ranges::transform(tensors, std::back_inserter(nodes), &Tensor::node);
  return nodes;
}

std::vector<Id> gradients(Graph& graph, std::span<const Id> results, std::span<const Id> seeds,
                          std::span<const Id> sources) {
  RowGradients found(graph, sources, results);
  for (size_t i = 0; i < results.size(); ++i)
    found.seed(results[i], graph.value(seeds[i]), results.size() > 1);
  found.run();
  std::vector<Id> nodes;
  for (const Id source : sources)
    nodes.push_back(graph.stretched(graph.id(found.of(source)), graph[source].length));
  return nodes;
}

}  // namespace

Body backward_frame(const Body& forward) {
  Body body = forward;
  add_inputs_like(body, floats_among(forward.outputs), "grad_");
  const bool has_batch = std::ranges::any_of(forward.inputs, &Tensor::is_batched);
  body.outputs = floats_among(forward.inputs);
  for (Tensor& output : body.outputs) {
    output.name = "grad_" + output.name;
    output.is_summed = has_batch && !output.is_batched;
  }
  return body;
}

Body backward_of(const Body& forward) {
  Body body = backward_frame(forward);
  const std::vector<Id> found =
      gradients(body.graph, nodes_of(floats_among(forward.outputs)),
                nodes_of(std::span(body.inputs).subspan(forward.inputs.size())), nodes_of(body.outputs));
  for (size_t i = 0; i < found.size(); ++i) body.outputs[i].node = found[i];
  return body.copied([](auto&&...) {});
}

Body tangent_of(const Body& forward, const Body& backward) {
  // The tangents are numbered after the gradients, until those give way to ones.
  Body body = backward;
  const size_t count = forward.inputs.size();
  const std::vector<Tensor> inputs(backward.inputs.begin(),
                                   backward.inputs.begin() + std::ssize(forward.inputs));
  const std::vector<Id> grads = nodes_of(std::span(backward.inputs).subspan(count));
  const std::vector<Id> tangents = add_inputs_like(body, floats_among(inputs), "tangent_");
  const std::vector<Id> found = gradients(body.graph, nodes_of(backward.outputs), tangents, grads);
  body.outputs = floats_among(forward.outputs);
  for (size_t i = 0; i < found.size(); ++i) {
    body.outputs[i].name.insert(0, "tangent_");
    body.outputs[i].node = found[i];
  }
  body.inputs.erase(body.inputs.begin() + std::ssize(inputs), body.inputs.end() - std::ssize(tangents));
  return body.copied([&](Graph& graph, std::vector<Id>& copies) {
    const auto length_of = [&](Id node) {
      const Id length = body.graph[node].length;
      graph.copy(body.graph, {&length, 1}, copies);
      return length == kNone ? kNone : copies[length];
    };
    for (const Id grad : grads) copies[grad] = graph.stretched(graph.constant(1), length_of(grad));
    for (auto index = static_cast<int32_t>(count); const Id tangent : tangents)
      copies[tangent] = graph.input(index++, length_of(tangent), true);
  });
}

}  // namespace dlop::impl::expr

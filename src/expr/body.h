// An op's formula: a graph, and how the op's tensors meet it.
#pragma once

#include <memory>
#include <string>

#include "expr/graph.h"

namespace dlop::impl::expr {

struct Tensor {
  std::string name;
  bool is_batched;  // it has `...`
  bool is_row;
  bool is_float;
  bool is_summed;  // an output that is the sum of its rows' values
  Id node = kNone;
};

// An index that fails the call.
struct Check {
  Id fails;
  Id index;
  Id length;
};

struct Body {
  // Each input's node, which a caller then uses to record the rest.
  void add_inputs(std::vector<Tensor> given);
  // Makes the node of a plugin's graph. `made` has the nodes of those before it.
  Id add(const DlopNode* nodes, std::span<const Id> made);
  // Refuses a row for a scalar, and the reverse. It then finds the checks.
  void set_outputs(std::vector<Tensor> given, std::span<const Id> results);

  // The same in a graph of its own, with no node that it does not need. An output's node may be kNone.
  // `prepare(graph, copies)` may first put nodes of the new graph in place of some, as for Graph::copy.
  template <typename Prepare>
  Body copied(Prepare prepare) const {
    Body other{{}, inputs, outputs, checks, num_attrs};
    std::vector<Id> copies(graph.size(), kNone);
    prepare(other.graph, copies);
    other.graph.copy(graph, roots(), copies);
    other.renumber(copies);
    return other;
  }

  // The nodes of its tensors and its checks.
  std::vector<Id> roots() const;
  // Counts the inputs and then the outputs.
  const Tensor& tensor(size_t index) const {
    return index < inputs.size() ? inputs[index] : outputs[index - inputs.size()];
  }
  // Whether any check depends on the elements of an input.
  bool checks_data() const;
  // Whether all its tensors are floats with `...` and no row, and it uses no row.
  bool is_elementwise() const;
  // For each input, a bit for each output that reads it. That is 0 if they all do, or if a check does.
  std::vector<uint64_t> only_for() const;

  Graph graph;
  std::vector<Tensor> inputs;
  std::vector<Tensor> outputs;
  std::vector<Check> checks;
  int32_t num_attrs = 0;

 private:
  void renumber(const std::vector<Id>& copies);
  void find_checks();
};

// Refuses a graph whose counts, operands or types do not fit together, or do not fit these tensors.
Body read_body(const DlopBody& given, std::vector<Tensor> inputs, std::vector<Tensor> outputs,
               int32_t num_attrs);

}  // namespace dlop::impl::expr

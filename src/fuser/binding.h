#pragma once

#include <map>

#include "fuser/plan.h"
#include "host/bound_call.h"

namespace dlop::impl::fuser {

// A call of a node; or with none, a sum of one value into another; or with no input either, a blank.
struct Instruction {
  const Node* node = nullptr;
  BoundCall* call = nullptr;   // null if it only makes views
  std::vector<Value> inputs;   // absent if it does not read them
  std::vector<Value> outputs;  // absent if it does not make them
  uint64_t unwanted = 0;
};

// One direction, ready to run.
struct Program {
  std::vector<Instruction> instructions;
  std::vector<Value> results;
  std::vector<int32_t> uses;        // for each value: how many inputs of instructions, and results, it is
  std::vector<const Group*> split;  // those that do not fuse for these shapes
};

// A plan for the latest shapes. The bound calls, with their state and their helpers' plans, outlast those.
class Binding {
 public:
  Binding(std::shared_ptr<Context> context, const Graph& graph, const Plan& plan)
      : context_(std::move(context)), graph_(graph), plan_(plan) {}

  // Refuses inputs that some stage would. They have the plan's dtypes.
  void bind(std::span<const DlopTensor* const> inputs);
  // For when attributes have changed.
  void forget() { directions_bound_ = 0; }

  // Its results are the outputs, and then the saved values.
  const Program& forward() const { return programs_[0]; }
  const Program& backward();
  bool splits(const Group& group) const;

  // A dense tensor with no data, or null if the value is absent.
  const View* type(Value value) const {
    return value != kAbsent && types_[value] ? &*types_[value] : nullptr;
  }

 private:
  std::span<const DlopShape> infer(const Node& node);
  void set_type(Value value, const DlopShape& shape);
  void infer_outputs(const Node& node);
  bool needs_sum(Gradient gradient) const;
  bool still_fuses(const Group& group, const std::vector<int32_t>& readers);

  void emit(const Grouping& grouping, const std::vector<int32_t>& readers, Program& program);
  void emit(const Node& node, const std::vector<int32_t>& readers, Program& program);
  Value emit_sum(Gradient gradient, Program& program);
  void count_uses(Program& program) const;

  const std::shared_ptr<Context> context_;
  const Graph& graph_;
  const Plan& plan_;
  std::map<const Node*, std::unique_ptr<BoundCall>> calls_;

  int directions_bound_ = 0;
  std::vector<std::optional<View>> types_;
  Program programs_[2];
  Inference inference_;
  std::vector<DlopShape> shapes_;
};

}  // namespace dlop::impl::fuser

#pragma once

#include <unordered_map>

#include "attributes.h"
#include "constants.h"
#include "operand.h"
#include "rules/places.h"
#include "services.h"

namespace dlop::torch {

// Runs an op on the arguments of its primitive, whose schema python/dlop/torch/_schema.py writes: the inputs,
// the attributes, `key` and `first` if it is random, and `unwanted` if it has an optional output. One thread
// uses it at a time, and needs no GIL.
class Call {
 public:
  explicit Call(const DlopOp& op);

  void read(const Boxed* stack);
  void run();
  void write(Boxed* stack);
  // Lets go of every tensor.
  void clear();
  // Frees what it keeps for constants that are gone.
  void drop_dead_constants();

  const DlopOp& op() const { return op_; }
  // In both lists, variadic tensors are spread out and an absent one is null.
  const std::vector<Operand>& inputs() const { return inputs_; }
  std::vector<Tensor>& outputs() { return outputs_; }
  const std::vector<DlopAttr>& attributes() const { return attributes_.all(); }
  Handle key() const { return key_.handle(); }
  uint64_t first() const { return first_; }
  bool takes_unwanted() const { return takes_unwanted_; }
  uint64_t unwanted() const { return unwanted_; }

 private:
  static DlopStatus allocate_output(void* self, int32_t output, DlopPart part, DLTensor* tensor);
  host::BoundCall& bind(const std::shared_ptr<const Constant>& constant, uint64_t identity);
  DlopTensor* view(Operand& operand, const char* name, bool written) const;
  DlopRandomKey random_key(DLDevice device);

  const DlopOp& op_;
  bool takes_unwanted_ = false;
  Services services_;
  std::optional<host::BoundCall> bound_;
  // By the identity of a call's largest constant, so that each layer of a model keeps its own state.
  std::unordered_map<uint64_t, std::pair<std::weak_ptr<const Constant>, std::optional<host::BoundCall>>>
      by_constant_;

  std::vector<Operand> inputs_;
  Attributes attributes_;
  Operand key_{nullptr};
  uint64_t first_ = 0;
  uint64_t unwanted_ = 0;

  std::vector<const DlopTensor*> views_;
  std::vector<OutputParts> parts_;
  std::vector<Tensor> outputs_;
};

}  // namespace dlop::torch

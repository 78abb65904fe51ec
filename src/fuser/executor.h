#pragma once

#include "fuser/binding.h"
#include "rules/layout.h"

namespace dlop::impl::fuser {

// Runs one program. It tracks which values lie in which buffer, so that an op works in place whenever its
// hint allows and nothing else needs the memory, and so that each buffer goes back after its last use.
class Executor {
 public:
  // `resource` is for copies and sums, and is in a run on the step's stream until the results are taken.
  // With `any_order`, new buffers need not be row-major.
  Executor(Resource& resource, bool any_order) : resource_(resource), any_order_(any_order) {}

  void begin(const DlopStep& step, const Binding& binding, const Program& program, int32_t given_buffers);

  // A tensor that the caller gave. The program may overwrite it only if it is `owned`.
  void give(Value value, const DlopTensor& tensor, int32_t buffer, bool owned);
  void give_zeros(Value value);
  // Moves a value that was given to a dense buffer of its own.
  void copy_out(Value value) { copy_out(value, rules::Order(held_[value].view.ndim)); }
  // Does so unless it is dense already, in an order that its readers take. One copy spares each of them its
  // own, and is a buffer to work in.
  void make_dense(Value value);
  bool is_needed(Value value) const { return held_[value].uses > 0; }
  const View& view(Value value) const { return held_[value].view; }

  void run(const DlopRandomKey& key);
  DlopStepTensor result(Value value) const;

 private:
  struct Held {
    View view;
    DlopTensor tensor;  // of `view`
    int32_t buffer;
    int32_t uses;  // still to come
  };
  struct Buffer {
    int32_t values = 0;  // those in it that are still needed
    bool owned = false;
  };

  void copy_out(Value value, const rules::Order& order);
  void place(Value value, const View& layout, void* data, int32_t buffer);
  void allocate(Value value) { allocate(value, *binding_->type(value)); }
  void allocate(Value value, View layout);
  void leave(int32_t buffer);
  View layout_of(const Instruction& instruction, size_t output);
  bool can_reuse(Value input, View layout) const;
  void make_view(Value input, Value output);
  void hide_order(const Instruction& instruction);
  void call(const Instruction& instruction, const DlopRandomKey& key);
  static DlopStatus allocate_view(void* self, int32_t output, DlopPart part, DLTensor* tensor);

  Resource& resource_;
  const bool any_order_;
  const DlopStep* step_ = nullptr;
  const Binding* binding_ = nullptr;
  const Program* program_ = nullptr;
  std::vector<Held> held_;
  std::vector<Buffer> buffers_;
  std::vector<const DlopTensor*> arguments_;
  std::vector<const DLTensor*> models_;  // a call's inputs, whose order its outputs may take
  std::vector<Held> permuted_;
};

}  // namespace dlop::impl::fuser

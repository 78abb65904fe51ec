#pragma once

#include <memory>
#include <vector>

#include "host/attributes.h"
#include "host/call_layout.h"
#include "host/resource.h"
#include "host/shortcut.h"

namespace dlop::impl {

class Backward;
class NestedCalls;

// An op with its attributes, and all that it keeps between runs. Its errors do not name the op: whoever
// calls it adds that.
class BoundCall : private ResourceOwner {
 public:
  struct Options {
    int depth = 0;            // how many kernels are calling each other above this one
    bool copy_views = false;  // give views memory of their own
    bool any_order = false;   // as dlop_allow_any_order
  };

  BoundCall(std::shared_ptr<Context> context, const Op& op, const DlopAttr* attrs, int32_t num_attrs,
            Options options);
  BoundCall(const BoundCall&) = delete;
  BoundCall& operator=(const BoundCall&) = delete;
  virtual ~BoundCall();

  const Op& op() const { return op_; }
  void rebind(const DlopAttr* attrs, int32_t num_attrs);
  void allow_any_order(bool allowed);

  // These two are inline, since a warm call is a few nanoseconds.
  [[gnu::always_inline]] void run(const DlopArguments& arguments) {
    if (!shortcut_.accept(arguments)) [[unlikely]]
      return run_in_full(arguments);
    compute_directly();
  }

  [[gnu::always_inline]] void run_again(void* const* data, void* stream) {
    if (!shortcut_.repeatable()) [[unlikely]]
      return execute_again(data, stream);
    shortcut_.point_at(data);
    compute_directly();
  }

  // For a caller that does the above by itself.
  DlopShortcut& shortcut() { return shortcut_.open(); }
  void end_directly(DlopStatus status);

  void run_backward(const DlopArguments& forward, const DlopArguments& gradients);
  const DlopResult& result() noexcept;
  const DlopInferred& infer(const DlopShape* inputs, int32_t num_inputs, int32_t num_symbols);

 private:
  enum class Last : uint8_t { Nothing, Partial, Run, Backward };

  [[gnu::always_inline]] void compute_directly() {
    const DlopStatus status = shortcut().compute(&call_);
    if ((status | shortcut().unfinished) != 0) [[unlikely]]
      end_directly(status);
  }
  void forget_last_run();

  void run_in_full(const DlopArguments& arguments);
  void plan(const DlopArguments& arguments);
  void release_device() noexcept;
  void execute(const DlopArguments& arguments, bool again);
  void execute_again(void* const* data, void* stream);
  void refuse_capture();
  void admit_sparse(const DlopArguments& arguments);
  void place_outputs(const DlopArguments& arguments);
  void stage_in();
  void compute(const DlopArguments& arguments);
  void stage_out();

  std::span<const Slot> slots() override { return layout_.slots(); }
  void allocate_output(int32_t output, int64_t count, int32_t index_bits) override;
  void call_op(const char* name, const DlopArguments& arguments, const DlopAttr* attrs,
               int32_t num_attrs) override;

  Last last_ = Last::Nothing;
  DlopCall call_{};
  Shortcut shortcut_;  // known only while the last run was of its kind, and succeeded
  CallLayout layout_;

  const std::shared_ptr<Context> context_;
  Resource resource_;
  const Op& op_;
  Options options_;
  Attributes attributes_;
  Inference inference_;

  const DlopKernel* kernel_ = nullptr;
  bool has_state_ = false;
  const DlopArguments* arguments_ = nullptr;  // while the kernel runs, unless it runs directly
  DlopRandomKey key_{};
  int32_t draws_left_ = 0;  // for the ops that the kernel calls
  std::unique_ptr<NestedCalls> nested_;
  std::unique_ptr<Backward> backward_;

  DlopResult result_{};
  std::vector<DlopTensor> result_tensors_;
  std::vector<const DlopTensor*> result_list_;
  std::vector<DlopShape> infer_inputs_;
  DlopInferred inferred_{};
};

}  // namespace dlop::impl

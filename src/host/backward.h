#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "host/bound_call.h"
#include "rules/wiring.h"

namespace dlop::impl {

// Runs an op's backward for dlop_run_backward: wires its tensors by name, stands zeros in for missing
// gradients, and sums the gradients of inputs that were broadcast.
class Backward {
 public:
  explicit Backward(std::shared_ptr<Context> context)
      : context_(std::move(context)), resource_(*context_, nullptr) {}

  void run(const Op& op, const DlopAttr* attrs, const DlopArguments& forward, const DlopArguments& gradients,
           bool any_order);
  const DlopResult& result() const { return result_; }

 private:
  // Where one of the backward's outputs goes.
  struct Target {
    int input;  // the forward's
    bool wanted;
    bool via_workspace;  // it is to be summed, or thrown away
  };

  void bind(const DlopAttr* attrs);
  void wire_inputs(const DlopArguments& forward);
  const DlopTensor* output_gradient(const DlopArguments& forward, int output, bool optional);
  uint64_t wire_outputs(const DlopArguments& forward);
  const TensorSpec& input_spec(int input) const {
    return spec_at(form_->parsed->inputs, input, shapes_.size());
  }
  std::string input_name(int input) const { return name_at(form_->parsed->inputs, input, shapes_.size()); }
  bool was_broadcast(int input) const;
  static DlopStatus allocate(void* self, int32_t output, DlopPart part, DLTensor* tensor);
  void deliver(const DlopArguments& forward, const Target& target, const DlopTensor& gradient);
  // A dense tensor that lasts until the next run.
  const DlopTensor* keep(const DLTensor& tensor);

  const std::shared_ptr<Context> context_;
  Resource resource_;
  Inference inference_;
  std::unique_ptr<BoundCall> call_;

  const Op* form_ = nullptr;
  rules::Wiring wiring_;
  const DlopArguments* gradients_ = nullptr;
  std::vector<DlopShape> shapes_;
  std::vector<DlopAttr> attrs_;
  std::vector<const DlopTensor*> inputs_;
  std::vector<const DlopTensor*> outputs_;
  std::vector<Target> targets_;
  std::deque<std::pair<View, DlopTensor>> kept_;
  size_t num_kept_ = 0;
  std::vector<const DlopTensor*> results_;
  DlopResult result_{};
};

}  // namespace dlop::impl

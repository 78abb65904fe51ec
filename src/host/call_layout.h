#pragma once

#include <span>
#include <string>
#include <vector>

#include "host/slot.h"
#include "registry/inference.h"
#include "rules/layout.h"

namespace dlop::impl {

// The tensors of a bound call. `plan` validates a call in full and keeps what it found, so that `accept`
// can check the next call by comparing it with that one.
class CallLayout {
 public:
  // Picks the form of `op`, and refuses bad arguments. With `copy_views`, no output is another's buffer.
  // With `any_order`, new outputs need not be row-major.
  void plan(const Op& op, const DlopAttr* attrs, const DlopArguments& arguments, Inference& inference,
            bool copy_views, bool any_order);
  void forget() { num_inputs_ = -1; }

  // Takes the arguments' addresses if they are in all else the planned ones.
  bool accept(const DlopArguments& arguments) {
    if (arguments.num_inputs != num_inputs_ || arguments.num_outputs != num_outputs_ ||
        arguments.unwanted != unwanted_ || (allocates_ && arguments.allocate == nullptr)) {
      return false;
    }
    if (staged_for_overlap_) [[unlikely]]
      clear_overlaps();
    return accept(arguments.inputs, num_inputs_, slots_.data()) &&
           accept(arguments.outputs, num_outputs_, first_output_);
  }

  // Stages what overlaps a written tensor, or refuses it. Returns whether it staged anything.
  bool settle_overlaps() {
    constexpr size_t kMostCompared = 16;  // each with each
    if (filled_.size() > kMostCompared) return stage_overlaps();
    for (const Slot* written : written_) {
      const auto at = reinterpret_cast<uintptr_t>(written->given.data);
      for (const Slot* other : filled_) {
        const auto other_at = reinterpret_cast<uintptr_t>(other->given.data);
        if (at + written->span.begin < other_at + other->span.end &&
            other_at + other->span.begin < at + written->span.end && other != written) [[unlikely]] {
          return stage_overlaps();
        }
      }
    }
    return false;
  }
  bool overlaps_written(const DLTensor& tensor) const;

  const Op& form() const { return *form_; }
  DLDevice device() const { return device_; }
  std::span<Slot> slots() { return slots_; }
  std::span<Slot> inputs() { return {slots_.data(), first_output_}; }
  std::span<Slot> outputs() { return {first_output_, slots_.data() + slots_.size()}; }
  // For DlopCall: the inputs, then the outputs.
  const DlopTensor* const* kernel_tensors() const { return kernel_tensors_.data(); }
  std::string name_of(const Slot& slot) const;
  // The input that an output views or may reuse.
  Slot& aliased_by(const Slot& output) { return slots_[places_.of(output.spec->alias).front()]; }

  // Whether the kernel runs on the caller's tensors just as they are.
  bool is_plain() const { return plain_; }
  // Whether there is anything for a kernel to write.
  bool needs_kernel() const { return needs_kernel_; }
  // Whether any tensor is sparse or data-dependent.
  bool is_irregular() const { return irregular_; }

 private:
  bool accept(const DlopTensor* const* tensors, int32_t count, Slot* slot) {
    if (count > 0 && tensors == nullptr) return false;
    for (int32_t i = 0; i < count; ++i, ++slot) {
      const DlopTensor* tensor = tensors[i];
      if (tensor == nullptr ? slot->source == Slot::Source::Given
                            : slot->source != Slot::Source::Given || !slot->accept(*tensor)) {
        return false;
      }
    }
    return true;
  }

  void plan_given(Slot& slot, const DlopTensor& tensor);
  void plan_order(const Inference& inference, bool any_order);
  void plan_kernel_view(Slot& slot) const;
  void plan_input(Slot& slot, const Inference& inference);
  void plan_output(Slot& slot, const DlopArguments& arguments, const Inference& inference, bool any_order);
  void plan_view(Slot& slot, bool copy_views);
  void summarise();
  bool stage_overlaps();
  void settle(Slot& written, Slot& other);
  void clear_overlaps();

  int32_t num_inputs_ = -1;  // as the caller counted them; -1 without a plan
  int32_t num_outputs_ = 0;
  uint64_t unwanted_ = 0;
  bool allocates_ = false;
  bool staged_for_overlap_ = false;
  bool plain_ = false;
  bool needs_kernel_ = false;
  bool irregular_ = false;
  std::vector<Slot> slots_;
  Slot* first_output_ = nullptr;
  std::vector<Slot*> filled_;    // given, dense and not empty
  std::vector<Slot*> written_;   // those of them that the op writes
  std::vector<Slot*> reaching_;  // in a sweep: those that are only read, and may not have ended

  const Op* form_ = nullptr;
  DLDevice device_{};
  const Slot* device_source_ = nullptr;
  rules::Places places_;  // of the inputs
  rules::Order order_;    // in which an elementwise kernel sees the dimensions of `...`
  std::vector<DlopShape> shapes_;
  std::vector<const DLTensor*> dense_inputs_;
  std::vector<const DlopTensor*> kernel_tensors_;
};

}  // namespace dlop::impl

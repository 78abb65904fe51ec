#pragma once

#include <array>

#include "host/call_layout.h"

namespace dlop::impl {

// CallLayout's `accept` and overlap test once more, in a few cache lines of straight code, for the usual
// call: a few small-ranked tensors that the kernel takes as they are. It accepts only what those would.
class Shortcut {
 public:
  // Prepares for calls like the one that `layout` has just accepted, if that is the usual kind.
  void learn(CallLayout& layout, const DlopArguments& arguments);
  void forget() {
    accept_ = refuse_all;
    count_ = 0;
    open_.num_tensors = -1;
  }
  bool known() const { return count_ != 0; }

  // Points the kernel's tensors at the arguments' memory, if they are in all else the learnt ones and
  // nothing written overlaps more than it did.
  bool accept(const DlopArguments& arguments) const { return accept_(*this, arguments); }

  // The same with no checks, if it is repeatable: a vouch does not carry over to other memory.
  bool repeatable() const { return open_.num_tensors >= 0; }
  [[gnu::always_inline]] void point_at(void* const* data) const {
#pragma GCC unroll 6
    for (int i = 0; i < kMostTensors; ++i) {
      open_.tensors[i]->dl.data = data[i];
      if (count_ == i + 1) break;
    }
  }
  // What a caller needs to repeat by itself. This class keeps its tensors, and the bound call the rest.
  DlopShortcut& open() { return open_; }

 private:
  static constexpr int kMostInputs = 4;
  static constexpr int kMostOutputs = 2;
  static constexpr int kMostTensors = kMostInputs + kMostOutputs;
  static_assert(kMostTensors <= std::extent_v<decltype(DlopShortcut::tensors)>);
  static constexpr int kMostRank = 6;

  // Neighbouring fields of DlopTensor are compared as one word.
  struct Expected {
    uint64_t device;
    uint64_t rank_and_dtype;
    uint64_t format_and_flags;
    uint64_t alignment_mask;
    std::array<std::array<int64_t, 2>, kMostRank> size_and_stride;
    bool dense;
  };
  // Tensors i < j collide if address i - address j + shift is below width, modulo 2^64.
  struct Collision {
    uint64_t shift;
    uint64_t width;
    bool in_place;  // the two have been accepted at one address
  };

  static bool refuse_all(const Shortcut&, const DlopArguments&) { return false; }
  template <int Inputs, int Outputs>
  static bool accept_counted(const Shortcut& self, const DlopArguments& arguments);
  void take_identities(const DlopArguments& arguments) const;

  bool (*accept_)(const Shortcut&, const DlopArguments&) = refuse_all;
  int count_ = 0;
  bool vouched_ = false;
  uint64_t unwanted_ = 0;
  DlopShortcut open_{.struct_size = sizeof open_, .num_tensors = -1};
  std::array<Collision, kMostTensors*(kMostTensors - 1) / 2> collisions_{};
  std::array<Expected, kMostTensors> expected_{};
};

}  // namespace dlop::impl

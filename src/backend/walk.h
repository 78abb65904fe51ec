#pragma once

#include "backend/cpu/loop_nest.h"

namespace dlop::impl {

// An order in which to visit the elements of tensors that have one shape.
class Walk {
 public:
  struct Step {
    int dim;
    int64_t size;
    int64_t scale;  // how many positions of `dim` it moves
  };

  // Follows the memory of `leader`.
  explicit Walk(const DLTensor& leader) {
    for (int dim = 0; dim < leader.ndim; ++dim) {
      if (leader.shape[dim] == 1) continue;
      int at = depth_++;
      for (; at > 0 && std::abs(leader.strides[steps_[at - 1].dim]) < std::abs(leader.strides[dim]); --at) {
        steps_[at] = steps_[at - 1];
      }
      steps_[at] = {dim, leader.shape[dim], 1};
    }
  }

  int depth() const { return depth_; }
  // Outermost first.
  Step& operator[](int index) { return steps_[index]; }

  // Goes across step `across` before the innermost has passed more than `width` elements, which divides it.
  void cut_into_strips(int across, int64_t width) {
    const Step inner = steps_[depth_ - 1];
    std::rotate(&steps_[across], &steps_[across + 1], &steps_[depth_]);
    steps_[depth_ - 2] = {inner.dim, inner.size / width, width};
    steps_[depth_++] = {inner.dim, width, 1};
  }

  int64_t count() const {
    int64_t count = 1;
    for (int i = 0; i < depth_; ++i) count *= steps_[i].size;
    return count;
  }

  // The fewest loops whose `from` is an offset in `tensor`, and whose `to` is the position in this walk.
  void find_loops(const DLTensor& tensor, cpu::LoopNest& loops) const {
    new (&loops) cpu::LoopNest;  // an assignment would copy all the loops that it has room for
    int64_t inside = count();
    for (int i = 0; i < depth_; ++i) {
      const Step& step = steps_[i];
      inside = i + 1 < depth_ ? inside / step.size : 1;
      loops.add({step.size, tensor.strides[step.dim] * step.scale, inside});
    }
    loops.simplify(&cpu::Loop::to);
  }

 private:
  std::array<Step, DLOP_MAX_RANK> steps_;
  int depth_ = 0;
};

}  // namespace dlop::impl

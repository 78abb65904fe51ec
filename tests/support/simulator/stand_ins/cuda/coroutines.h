// Each thread of a block is a coroutine. A warp runs alone until all its threads reach a barrier, and warps
// run last to first, so a kernel that lacks a barrier fails.
#pragma once

#include <ucontext.h>

#include <cmath>
#include <functional>
#include <memory>
#include <vector>

namespace standard::cuda {

struct Index {
  unsigned x;
};
inline Index threadIdx, blockIdx, blockDim, gridDim;  // NOLINT(readability-identifier-naming)

class Block {
 public:
  static Block& one() {
    static Block block;
    return block;
  }

  void run(const std::function<void()>& body) {
    body_ = &body;
    for (unsigned i = 0; i < blockDim.x; ++i) start(threads_[i]);
    for (bool going = true; going;) {
      going = false;
      for (unsigned end = blockDim.x; end > 0; end -= kLanes) going |= run_warp(end);
    }
  }

  void wait_for_block() { pause(State::AtBarrier); }

  double exchange(double value, unsigned gap) {
    threads_[threadIdx.x].offered = value;
    pause(State::Shuffling);
    return shuffled_[(threadIdx.x ^ gap) % kLanes];
  }

 private:
  static constexpr unsigned kLanes = 32;
  static constexpr size_t kStackBytes = 1 << 15;
  enum class State { Shuffling, AtBarrier, Done };

  struct Thread {
    ucontext_t context;
    std::unique_ptr<char[]> stack;
    State state;
    double offered;
  };

  void start(Thread& thread) {
    if (!thread.stack) {
      thread.stack = std::make_unique_for_overwrite<char[]>(kStackBytes);
      getcontext(&thread.context);
    }
    thread.context.uc_stack = {.ss_sp = thread.stack.get(), .ss_size = kStackBytes};
    thread.context.uc_link = &scheduler_;
    thread.state = State::AtBarrier;
    const auto enter = [] {
      (*one().body_)();
      one().threads_[threadIdx.x].state = State::Done;
    };
    makecontext(&thread.context, enter, 0);
  }

  // Says whether any of the warp's threads stopped at a barrier.
  bool run_warp(unsigned end) {
    for (;;) {
      for (threadIdx.x = end; threadIdx.x-- > end - kLanes;) {
        Thread& thread = threads_[threadIdx.x];
        if (thread.state != State::Done) swapcontext(&scheduler_, &thread.context);
      }
      unsigned shuffling = 0;
      bool waiting = false;
      for (unsigned lane = 0; lane < kLanes; ++lane) {
        const Thread& thread = threads_[end - kLanes + lane];
        shuffling += thread.state == State::Shuffling;
        waiting |= thread.state == State::AtBarrier;
        shuffled_[lane] = thread.state == State::Shuffling ? thread.offered : NAN;
      }
      if (shuffling == 0) return waiting;
    }
  }

  void pause(State state) {
    Thread& thread = threads_[threadIdx.x];
    thread.state = state;
    swapcontext(&thread.context, &scheduler_);
  }

  const std::function<void()>* body_ = nullptr;
  ucontext_t scheduler_{};
  std::vector<Thread> threads_{1024};
  double shuffled_[kLanes] = {};
};

}  // namespace standard::cuda

// Makes two threads meet at a chosen instruction, so that a race shows on any machine, and shows again.
#pragma once

#include <semaphore.h>

#include <functional>
#include <thread>

namespace dlop::impl::check {

// The processor raises SIGTRAP after each instruction while this bit of its flags is set.
inline constexpr int kTrapFlag = 0x100;

// A thread that does its job when it is let, or else as this ends.
class WaitingThread {
 public:
  explicit WaitingThread(const std::function<void()>& job);
  WaitingThread(const WaitingThread&) = delete;
  WaitingThread& operator=(const WaitingThread&) = delete;
  ~WaitingThread() { sem_post(&go_); }

  // It is safe in a signal handler. The wait has an end, since the caller may hold a lock that the job needs.
  void let_it_run();

 private:
  sem_t go_{};
  sem_t begun_{};
  sem_t done_{};
  std::jthread thread_;
};

// Pauses `first` after `steps` instructions, and runs `second` meanwhile on another thread. Where
// instructions cannot be counted, one runs after the other.
void interleave(int steps, const std::function<void()>& first, const std::function<void()>& second);

}  // namespace dlop::impl::check

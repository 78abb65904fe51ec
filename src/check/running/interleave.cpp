#include "check/running/interleave.h"

#include <atomic>
#include <csignal>
#include <cstring>
#include <ctime>

#include "check/base/stack.h"

namespace dlop::impl::check {
namespace {

struct Meeting {
  WaitingThread other;
  std::atomic<int> steps_left;
};

thread_local std::atomic<Meeting*> meeting = nullptr;

void on_step(int signal, siginfo_t* /*info*/, [[maybe_unused]] void* context) {
  Meeting* const now = meeting;
  if (now == nullptr) {
    die_of_signal(signal);
    return;
  }
#ifdef __x86_64__
  greg_t* const registers = static_cast<ucontext_t*>(context)->uc_mcontext.gregs;
  const char* next = nullptr;
  std::memcpy(static_cast<void*>(&next), &registers[REG_RIP], sizeof next);
  // Counting stops at a system call, which might block this signal or hand the flag to a new thread.
  if (now->steps_left-- > 0 && (next[0] != 0x0f || next[1] != 0x05)) {
    registers[REG_EFL] |= kTrapFlag;
    return;
  }
  registers[REG_EFL] &= ~kTrapFlag;
#endif
  now->other.let_it_run();
}

}  // namespace

WaitingThread::WaitingThread(const std::function<void()>& job) {
  for (sem_t* each : {&go_, &begun_, &done_}) sem_init(each, 0, 0);
  thread_ = std::jthread([this, job] {
    sem_wait(&go_);
    sem_post(&begun_);
    job();
    sem_post(&done_);
  });
}

void WaitingThread::let_it_run() {
  constexpr long kSecond = 1'000'000'000;
  sem_post(&go_);
  sem_wait(&begun_);
  timespec end{};
  clock_gettime(CLOCK_REALTIME, &end);
  end.tv_nsec += kSecond / 50;
  end = {end.tv_sec + end.tv_nsec / kSecond, end.tv_nsec % kSecond};
  sem_timedwait(&done_, &end);
}

void interleave(int steps, const std::function<void()>& first, const std::function<void()>& second) {
  struct sigaction action{};
  action.sa_sigaction = on_step;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGTRAP, &action, nullptr);

  Meeting here{WaitingThread(second), steps};
  Meeting* const outer = meeting.exchange(&here);
  std::raise(SIGTRAP);
  first();
  here.steps_left = 0;
  meeting = outer;
}

}  // namespace dlop::impl::check

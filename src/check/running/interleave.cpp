#include "check/running/interleave.h"

#include <semaphore.h>

#include <atomic>
#include <csignal>
#include <cstring>
#include <ctime>
#include <thread>

namespace dlop::impl::check {
namespace {

struct Meeting {
  explicit Meeting(int steps) : steps_left(steps) {
    for (sem_t* each : {&go, &begun, &done}) sem_init(each, 0, 0);
  }

  // The wait has an end, since the paused thread may hold a lock that the other needs.
  void let_the_other_run() {
    constexpr long kSecond = 1'000'000'000;
    sem_post(&go);
    sem_wait(&begun);
    timespec end{};
    clock_gettime(CLOCK_MONOTONIC, &end);
    end.tv_nsec += kSecond / 50;
    end = {end.tv_sec + end.tv_nsec / kSecond, end.tv_nsec % kSecond};
    sem_clockwait(&done, CLOCK_MONOTONIC, &end);
  }

  std::atomic<int> steps_left;
  sem_t go{};
  sem_t begun{};
  sem_t done{};
};

thread_local std::atomic<Meeting*> meeting = nullptr;

// The processor raises SIGTRAP after each instruction while its trap flag is set.
void on_step(int signal, siginfo_t* /*info*/, [[maybe_unused]] void* context) {
  Meeting* const now = meeting;
  if (now == nullptr) {
    std::signal(signal, SIG_DFL);
    std::raise(signal);
    return;
  }
#ifdef __x86_64__
  constexpr greg_t kTrapFlag = 0x100;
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
  now->let_the_other_run();
}

}  // namespace

void interleave(int steps, const std::function<void()>& first, const std::function<void()>& second) {
  struct sigaction action{};
  action.sa_sigaction = on_step;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGTRAP, &action, nullptr);

  Meeting here(steps);
  const std::jthread other([&] {
    sem_wait(&here.go);
    sem_post(&here.begun);
    second();
    sem_post(&here.done);
  });
  Meeting* const outer = meeting.exchange(&here);
  std::raise(SIGTRAP);
  first();
  here.steps_left = 0;
  sem_post(&here.go);
  meeting = outer;
}

}  // namespace dlop::impl::check

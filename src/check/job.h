// What one worker does: it tries one op on its scheduled calls, or tries to make a failing call smaller.
#pragma once

#include "check/options.h"
#include "rules/wiring.h"

namespace dlop::impl::check {

// A failing call, named so that another worker can make it again.
struct ShrinkPath {
  int scheduled = 0;       // the index of the call that first failed
  int probe = 0;           // that it failed
  std::vector<int> steps;  // the index of each smaller call that failed in turn
  int next = 0;            // the first smaller call of that one to try
};

// The last two need a process in which the op has not yet run.
enum class Stage { Calls, History, Vast };

struct Job {
  int form = 0;                                // its position in `forms_of`
  std::optional<rules::Direction> derivative;  // to compare with finite differences, if any
  std::string device;                          // empty for the CPU
  Stage stage = Stage::Calls;
  double spent = 0;  // seconds of the processor's time that its forward's vast calls took
  std::optional<ShrinkPath> shrinking;
};

// Runs in a worker.
void run_job(const Options& options, const Job& job);

}  // namespace dlop::impl::check

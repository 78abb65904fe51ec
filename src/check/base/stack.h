// Where a worker was when it died: the worker records its stack, and its parent finds the source lines.
#pragma once

#include <atomic>
#include <climits>
#include <cstdint>
#include <string>
#include <vector>

namespace dlop::impl::check {

// It lies in memory that the two share, and starts as zeros.
struct Stack {
  struct Frame {
    uintptr_t address;  // as the file numbers them
    char file[PATH_MAX];
  };
  std::atomic<bool> is_taken;
  unsigned size;
  Frame frames[64];  // the innermost first
};

// For a worker. From now on a fatal signal records the stack there, as `record_stack` does.
void record_stack_in(Stack& stack);

// Only the first call records. These two are for signal handlers too.
void record_stack();
void die_of_signal(int signal);

// Names the files whose frames `describe` shows.
void set_plugin_files(std::vector<std::string> paths);

// A line for each of the plugins' own functions, such as "\nin softmax, at /src/mine.cpp:12".
std::string describe(const Stack& stack);

}  // namespace dlop::impl::check

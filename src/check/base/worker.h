// Runs a plugin's code in a child process, so that whatever it does can be reported.
#pragma once

#include <atomic>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "check/base/finding.h"

namespace dlop::impl::check {

// The call that a worker is trying.
struct Place {
  int index = -1;  // among the calls of its job; -1 before the first
  int probe = 0;   // among the probes of its job
  uint64_t seed = 0;
  std::string call;    // as the op under check gets it
  std::string source;  // as --call takes it, which for a backward is its forward's call
};

struct Outcome {
  std::optional<Finding> finding;
  Place place;                     // of the finding
  std::vector<std::string> lines;  // from `tell`
};

// Runs `job` in a child. Its finding is one that it throws, a crash, or `timeout` seconds with no
// `heartbeat`. Any other exception is thrown again here, as an Error. While it waits, it gives `waiting` the
// index of the child's call. A worker may have workers of its own.
Outcome run_in_worker(const std::function<void()>& job, double timeout,
                      const std::function<void(int)>& waiting = {});

// The processor's time that all workers have taken.
double workers_seconds();

// The rest is for the job. Outside a worker it has no effect on any outcome.

void heartbeat();
void set_place(const Place& place);
void tell(std::string_view line);

// The first letter of each line that a job tells.
enum Told : char {
  kCalls = 'c',      // how many it tried
  kNote = 'n',       // something that the author should know
  kLeftOut = 'l',    // what would have taken too long
  kUnchecked = 'u',  // why it could not do its job
};
void tell(Told kind, std::string_view words);

// Tells a note about the present call and circumstance, unless there has been one on this topic.
void note(const std::string& topic, std::string_view words);
bool has_noted(const std::string& topic);

// What is special about the runs made while it lasts, such as "with 3 threads". A finding starts with that,
// and has the kind `blame`, if there is one, unless it is a crash or a hang. Circumstances nest.
class Circumstance {
 public:
  explicit Circumstance(std::string_view words, std::optional<Kind> blame = {});
  Circumstance(const Circumstance&) = delete;
  Circumstance& operator=(const Circumstance&) = delete;
  ~Circumstance();

 private:
  size_t outer_size_ = 0;
  std::optional<Kind> outer_blame_;
};

// A finding under the present circumstance.
Finding finding(Kind kind, std::string_view message);
[[noreturn]] inline void found(Kind kind, std::string_view message) { throw finding(kind, message); }

// Ends the worker at once with no finding. It is safe in a signal handler.
[[noreturn]] void give_up();

// Ends the worker at once with a finding. It is safe in a signal handler.
[[noreturn]] void die_of(Kind kind, std::string_view message);

}  // namespace dlop::impl::check

// Two devices whose streams run nothing until someone waits for them. Their memory can be touched only by
// their own work, from its allocation to its release, and starts as all ones: NaN, as any float.
//
// Misuse is reported, and the tests fail on any report that they do not expect.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

namespace simulated {

using Task = std::function<void()>;
using Graph = std::vector<Task>;

struct Stream {
  int device;
  std::deque<Task> pending;
  Graph* capture = nullptr;
  bool aside = false;  // dlop made it for itself, and it waits for no other
};

class Machine {
 public:
  static constexpr int kDevices = 2;
  static constexpr int kNoContext = -1;

  Machine();

  // The device whose context is current on this thread. A thread starts with none.
  int context() const;
  void set_context(int device);
  // The same, but a thread with none gets that of device 0, as in any call of the CUDA runtime that needs
  // one.
  int use_context();

  // Notes a call that spoils any capture that is under way, unless this thread's mode is the relaxed one.
  void note_unsafe_call(const std::string& name);
  bool exchange_relaxed(bool relaxed);

  // A null `handle` is the current device's default stream.
  Stream& stream(void* handle);
  // The stream that a framework has made current. Work on any other of that device is a fault.
  void expect(int device, void* handle);
  bool is_expected(void* handle);
  void forbid_waits(bool forbidden) { waits_forbidden_ = forbidden; }

  // For the code under test.
  void queue(void* handle, Task task);
  void wait(void* handle);
  void* allocate(size_t bytes, void* handle);
  void release(void* memory, void* handle);

  // For the tests themselves: no check of the stream or of the current device.
  void push(Stream& stream, Task task);
  void drain(Stream& stream);
  void* reserve(int device, size_t bytes);
  void begin_life(void* memory);
  void end_life(void* memory);

  void report(const std::string& fault);
  void require(bool condition, const char* fault) {
    if (!condition) report(fault);
  }
  // What has been reported since the last time, a line for each.
  std::string take_faults();

  std::vector<std::string> traces;  // each range that has been opened
  int open_traces = 0;
  std::atomic<int> captures = 0;       // that are under way
  std::atomic<int> contexts_used = 0;  // a bit for each device that has been made current
  int64_t workspace_taken = 0;         // by `allocate`, counted in requests
  int64_t workspace_held = 0;

 private:
  struct Block {
    int device;
    char* pages;
    size_t size;
  };

  void protect(const Block& block, bool open) const;
  void run_guarded(const Task& task);

  std::recursive_mutex mutex_;
  std::array<Stream, kDevices> defaults_{{{0}, {1}}};
  std::array<Stream*, kDevices> expected_{&defaults_[0], &defaults_[1]};
  char* unused_;  // addresses are never used twice
  std::map<void*, Block> known_;
  std::map<void*, Block> alive_;
  int running_ = -1;  // the device whose work is running
  bool waits_forbidden_ = false;
  std::string faults_;
};

Machine& machine();

}  // namespace simulated

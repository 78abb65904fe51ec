#include "machine.h"

#include <sys/mman.h>

#include <csetjmp>
#include <csignal>
#include <cstring>
#include <utility>

#include "base/error.h"

namespace simulated {
namespace {

constexpr size_t kAddresses = size_t{1} << 38;
constexpr size_t kMostBytes = size_t{1} << 30;
constexpr size_t kPage = 4096;
constexpr size_t kAlignment = 64;  // the least that a back end promises

thread_local int current_device = Machine::kNoContext;
thread_local bool is_relaxed = false;
sigjmp_buf escape;

size_t round_up(size_t bytes, size_t step) { return (bytes + step - 1) / step * step; }

}  // namespace

Machine& machine() {
  static auto* const only = new Machine;
  return *only;
}

Machine::Machine()
    : unused_(static_cast<char*>(
          mmap(nullptr, kAddresses, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0))) {
  if (unused_ == MAP_FAILED) dlop::impl::fail(DLOP_OUT_OF_MEMORY, "no addresses for the simulated device");
}

int Machine::context() const { return current_device; }

void Machine::set_context(int device) {
  if (device != kNoContext) contexts_used |= 1 << device;
  current_device = device;
}

int Machine::use_context() {
  if (current_device == kNoContext) set_context(0);
  return current_device;
}

void Machine::note_unsafe_call(const std::string& name) {
  if (captures > 0 && !is_relaxed) report(name + " spoilt a capture");
}

bool Machine::exchange_relaxed(bool relaxed) { return std::exchange(is_relaxed, relaxed); }

Stream& Machine::stream(void* handle) {
  return handle != nullptr ? *static_cast<Stream*>(handle) : defaults_[use_context()];
}

void Machine::expect(int device, void* handle) {
  expected_.at(device) = handle != nullptr ? static_cast<Stream*>(handle) : &defaults_[device];
}

bool Machine::is_expected(void* handle) {
  const Stream& target = stream(handle);
  return target.aside || &target == expected_[target.device];
}

void Machine::queue(void* handle, Task task) {
  Stream& target = stream(handle);
  if (target.device != use_context()) report("work was queued while another device was current");
  if (!is_expected(handle)) report("work was queued on the wrong stream");
  push(target, std::move(task));
}

void Machine::wait(void* handle) {
  if (waits_forbidden_ && !stream(handle).aside) report("the host waited for the device");
  if (stream(handle).capture != nullptr) report("a wait spoilt a capture");
  note_unsafe_call("a wait");
  queue(handle, [] {});
  drain(stream(handle));
}

void* Machine::allocate(size_t bytes, void* handle) {
  const std::scoped_lock lock(mutex_);
  if (stream(handle).capture == nullptr) note_unsafe_call("an allocation on another stream");
  void* memory = reserve(use_context(), bytes);
  queue(handle, [this, memory] { begin_life(memory); });
  ++workspace_taken;
  ++workspace_held;
  return memory;
}

void Machine::release(void* memory, void* handle) {
  const std::scoped_lock lock(mutex_);
  queue(handle, [this, memory] { end_life(memory); });
  --workspace_held;
}

void Machine::push(Stream& stream, Task task) {
  const std::scoped_lock lock(mutex_);
  if (stream.capture != nullptr) return stream.capture->push_back(std::move(task));
  stream.pending.push_back(std::move(task));
}

void Machine::drain(Stream& stream) {
  const std::scoped_lock lock(mutex_);
  const auto protect_all = [&](bool open) {
    for (const auto& [memory, block] : alive_) {
      if (block.device == stream.device) protect(block, open);
    }
  };
  struct sigaction handler{};
  struct sigaction previous{};
  handler.sa_handler = [](int) { siglongjmp(escape, 1); };
  handler.sa_flags = SA_NODEFER;
  sigaction(SIGSEGV, &handler, &previous);
  running_ = stream.device;
  protect_all(true);
  for (; !stream.pending.empty(); stream.pending.pop_front()) run_guarded(stream.pending.front());
  protect_all(false);
  running_ = -1;
  sigaction(SIGSEGV, &previous, nullptr);
}

void Machine::run_guarded(const Task& task) {
  if (sigsetjmp(escape, 0) == 0) return task();
  report("work touched memory that is released, out of bounds or another device's");
}

// A block ends where a page that is never opened starts.
void* Machine::reserve(int device, size_t bytes) {
  if (bytes > kMostBytes) {
    dlop::impl::fail(DLOP_OUT_OF_MEMORY, "out of memory: {} bytes were needed on ext_dev:{}", bytes, device);
  }
  const std::scoped_lock lock(mutex_);
  const Block block{device, unused_, round_up(bytes + 1, kPage)};
  unused_ += block.size + kPage;
  void* memory = block.pages + block.size - round_up(std::max<size_t>(bytes, 1), kAlignment);
  known_[memory] = block;
  return memory;
}

void Machine::begin_life(void* memory) {
  const std::scoped_lock lock(mutex_);
  const Block& block = alive_[memory] = known_.at(memory);
  protect(block, true);
  std::memset(block.pages, 0xff, block.size);
  if (running_ != block.device) protect(block, false);
}

void Machine::end_life(void* memory) {
  const std::scoped_lock lock(mutex_);
  if (alive_.erase(memory) == 0) return report("memory was released twice");
  const Block& block = known_.at(memory);
  madvise(block.pages, block.size, MADV_DONTNEED);
  protect(block, false);
}

void Machine::protect(const Block& block, bool open) const {
  mprotect(block.pages, block.size, open ? PROT_READ | PROT_WRITE : PROT_NONE);
}

void Machine::report(const std::string& fault) {
  const std::scoped_lock lock(mutex_);
  if (faults_.find(fault) == std::string::npos) faults_ += fault + "\n";
}

std::string Machine::take_faults() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(faults_, {});
}

}  // namespace simulated

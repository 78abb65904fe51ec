// Replaces operator new and posix_memalign for the whole process, libdlop included, to count their calls.
#include <dlfcn.h>
#include <execinfo.h>
#include <malloc.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <new>

#include "script.h"

namespace {

thread_local size_t allocations = 0;
thread_local bool ignoring_onednn = false;

bool is_within_onednn() {
  void* frames[64];
  return std::any_of(frames, frames + backtrace(frames, std::size(frames)), [](void* frame) {
    Dl_info place{};
    return dladdr(frame, &place) != 0 && std::strstr(place.dli_fname, "/libdnnl.so") != nullptr;
  });
}

void note_allocation() {
  if (!ignoring_onednn || !is_within_onednn()) ++allocations;
}

}  // namespace

size_t allocations_so_far() { return allocations; }

size_t allocations_outside_onednn(const std::function<void()>& action) {
  const size_t before = allocations;
  ignoring_onednn = true;
  action();
  ignoring_onednn = false;
  return allocations - before;
}

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): glibc's names are reserved
extern "C" __attribute__((visibility("default"))) int posix_memalign(void** memory, size_t alignment,
                                                                     size_t bytes) noexcept {
  note_allocation();
  *memory = memalign(alignment, bytes);
  return *memory == nullptr ? ENOMEM : 0;
}

void* operator new(size_t bytes, const std::nothrow_t&) noexcept {
  note_allocation();
  return std::malloc(bytes == 0 ? 1 : bytes);
}

void* operator new(size_t bytes) {
  if (void* memory = operator new(bytes, std::nothrow)) return memory;
  throw std::bad_alloc();
}

void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, size_t) noexcept { std::free(memory); }

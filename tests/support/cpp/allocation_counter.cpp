// Replaces operator new and C's aligned allocators for the whole process, libdlop included, to count their
// calls and to make them fail.
#include "allocation_counter.h"

#include <dlfcn.h>
#include <execinfo.h>
#include <link.h>
#include <malloc.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <new>

// The allocator beneath this one: AddressSanitizer's if it is there, or else the C library's.
extern "C" {
[[gnu::weak]] void* sanitizer_memalign(size_t, size_t) asm("__interceptor_memalign");
[[gnu::weak]] void sanitizer_free(void*) asm("__interceptor_free");
void* libc_memalign(size_t, size_t) asm("__libc_memalign");
void libc_free(void*) asm("__libc_free");
}

namespace {

thread_local size_t allocations = 0;
thread_local bool ignoring_onednn = false;
thread_local ptrdiff_t live = 0;
thread_local Shortage* shortage = nullptr;

// `free` takes malloc's blocks too, so the aligned ones are known by their addresses.
struct AlignedBlocks {
  std::array<void*, 1 << 12> addresses;
  size_t count = 0;
};
thread_local AlignedBlocks* aligned_blocks = nullptr;

bool is_onednn(void* code) {
  dl_find_object place;
  return _dl_find_object(code, &place) == 0 &&
         std::strstr(place.dlfo_link_map->l_name, "/libdnnl.so") != nullptr;
}

// The caller settles most cases, and spares the slow walk up the stack.
bool is_within_onednn(void* caller) {
  void* frames[64];
  return is_onednn(caller) || std::any_of(frames, frames + backtrace(frames, std::size(frames)), is_onednn);
}

bool admit(void* caller) {
  if (!ignoring_onednn || !is_within_onednn(caller)) ++allocations;
  if (shortage == nullptr || is_onednn(caller)) return true;
  const size_t number = shortage->asked++;
  return number < shortage->first || (number > shortage->first && !shortage->lasts) ||
         is_within_onednn(caller);
}

void* allocate(size_t bytes, void* caller) {
  if (!admit(caller)) return nullptr;
  ++live;
  return std::malloc(bytes == 0 ? 1 : bytes);
}

void* allocate_aligned(size_t alignment, size_t bytes, void* caller) {
  if (!admit(caller)) return nullptr;
  void* memory = (sanitizer_memalign != nullptr ? sanitizer_memalign : libc_memalign)(alignment, bytes);
  if (aligned_blocks != nullptr && memory != nullptr)
    aligned_blocks->addresses.at(aligned_blocks->count++) = memory;
  return memory;
}

}  // namespace

bool may_allocate() { return admit(nullptr); }

void set_shortage(Shortage* planned) { shortage = planned; }

size_t allocations_so_far() { return allocations; }

ptrdiff_t blocks_left_by(const std::function<void()>& action) {
  const ptrdiff_t before = live;
  AlignedBlocks blocks;
  aligned_blocks = &blocks;
  try {
    action();
  } catch (...) {
    aligned_blocks = nullptr;
    throw;
  }
  aligned_blocks = nullptr;
  return live - before + static_cast<ptrdiff_t>(blocks.count);
}

size_t allocations_outside_onednn(const std::function<void()>& action) {
  const size_t before = allocations;
  ignoring_onednn = true;
  action();
  ignoring_onednn = false;
  return allocations - before;
}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): glibc's names are reserved
extern "C" {

[[gnu::visibility("default")]] int posix_memalign(void** memory, size_t alignment, size_t bytes) noexcept {
  *memory = allocate_aligned(alignment, bytes, __builtin_return_address(0));
  return *memory == nullptr ? ENOMEM : 0;
}

// The aligned forms of operator new come here.
[[gnu::visibility("default")]] void* aligned_alloc(size_t alignment, size_t bytes) noexcept {
  return allocate_aligned(alignment, bytes, __builtin_return_address(0));
}

[[gnu::visibility("default")]] void* memalign(size_t alignment, size_t bytes) noexcept {
  return allocate_aligned(alignment, bytes, __builtin_return_address(0));
}

// The dynamic loader calls it before a sanitizer has started.
[[gnu::visibility("default"), gnu::no_sanitize("address", "undefined")]] void free(void* memory) noexcept {
  for (size_t i = 0; aligned_blocks != nullptr && i < aligned_blocks->count; ++i) {
    auto& [addresses, count] = *aligned_blocks;
    if (addresses[i] == memory) addresses[i] = addresses[--count];
  }
  (sanitizer_free != nullptr ? sanitizer_free : libc_free)(memory);
}
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

void* operator new(size_t bytes, const std::nothrow_t&) noexcept {
  return allocate(bytes, __builtin_return_address(0));
}

void* operator new(size_t bytes) {
  if (void* memory = allocate(bytes, __builtin_return_address(0))) return memory;
  throw std::bad_alloc();
}

void operator delete(void* memory) noexcept {
  live -= memory != nullptr ? 1 : 0;
  std::free(memory);
}

void operator delete(void* memory, size_t) noexcept { operator delete(memory); }

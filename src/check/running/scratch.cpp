#include "check/running/scratch.h"

#include <malloc.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <new>

#include "check/base/worker.h"

namespace dlop::impl::check {
namespace {

std::atomic<int> scratch_fill = -1;

}  // namespace

void watch_scratch(std::optional<uint8_t> fill) { scratch_fill = fill ? *fill : -1; }

}  // namespace dlop::impl::check

// A sanitizer has its own, and finds overruns by itself.
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)

namespace {

using namespace dlop::impl::check;

// After a block's own bytes come a margin, and then their number.
constexpr size_t kMargin = 256;
constexpr uint8_t kMarginFill = 0xa5;
constexpr size_t kMostFilled = 1 << 20;  // since a vast call may leave most of its scratch untouched

uint8_t* end_of_margin(void* block) {
  return static_cast<uint8_t*>(block) + malloc_usable_size(block) - sizeof(size_t);
}

}  // namespace

// The library's other aligned forms call these.
void* operator new(size_t bytes, std::align_val_t alignment) {
  void* block = nullptr;
  if (bytes > PTRDIFF_MAX || posix_memalign(&block, std::max(static_cast<size_t>(alignment), sizeof(void*)),
                                            bytes + kMargin + sizeof bytes) != 0)
    throw std::bad_alloc();
  if (const int fill = scratch_fill; fill >= 0) std::memset(block, fill, std::min(bytes, kMostFilled));
  std::memset(static_cast<uint8_t*>(block) + bytes, kMarginFill, kMargin);
  std::memcpy(end_of_margin(block), &bytes, sizeof bytes);
  return block;
}

void operator delete(void* block, std::align_val_t /*alignment*/) noexcept {
  if (block != nullptr && scratch_fill >= 0) {
    const auto* const start = static_cast<const uint8_t*>(block);
    size_t bytes = 0;
    std::memcpy(&bytes, end_of_margin(block), sizeof bytes);
    if (bytes > end_of_margin(block) - start - kMargin ||
        static_cast<size_t>(std::count(start + bytes, start + bytes + kMargin, kMarginFill)) != kMargin)
      die_of(Kind::WorkspaceOverrun, "it has written past the end of its scratch memory");
  }
  std::free(block);
}

#endif

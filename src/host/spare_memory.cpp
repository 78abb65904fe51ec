#include "host/spare_memory.h"

#include <bit>

#include "backend/backend.h"

namespace dlop::impl {
namespace {

constexpr size_t kMostKept = size_t{256} << 20;

size_t size_class(size_t bytes) { return std::bit_width((bytes - 1) / SpareMemory::kSmallest); }

}  // namespace

SpareMemory::~SpareMemory() {
  for (auto& alike : blocks_) {
    for (void* block : alike) cpu_backend().release(block, nullptr);
  }
}

void* SpareMemory::take(size_t bytes) {
  const size_t size = size_class(bytes);
  if (size >= kSizes) return cpu_backend().allocate(bytes, nullptr);
  for (auto& slot : blocks_[size]) {
    if (void* block = slot.exchange(nullptr)) {
      bytes_kept_ -= kSmallest << size;
      return block;
    }
  }
  return cpu_backend().allocate(kSmallest << size, nullptr);
}

void SpareMemory::give_back(void* memory, size_t bytes) noexcept {
  if (const size_t size = size_class(bytes); size < kSizes) {
    const size_t kept = bytes_kept_ += kSmallest << size;
    if (kept <= kMostKept) {
      for (auto& slot : blocks_[size]) {
        if (void* empty = nullptr; slot.compare_exchange_strong(empty, memory)) return;
      }
    }
    bytes_kept_ -= kSmallest << size;
  }
  cpu_backend().release(memory, nullptr);
}

}  // namespace dlop::impl

#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <cstdint>

namespace dlop::impl {

// For new memory on the CPU, where faults on small pages would cost more than filling them.
// It is only advice, so a kernel without huge pages may refuse it.
inline void advise_huge_pages(void* memory, size_t bytes) {
  constexpr size_t kWorthwhile = size_t{4} << 20;
  constexpr size_t kPage = 4096;
  if (bytes < kWorthwhile) return;
  const size_t lead = reinterpret_cast<uintptr_t>(memory) % kPage;
  madvise(static_cast<char*>(memory) - lead, bytes + lead, MADV_HUGEPAGE);
}

}  // namespace dlop::impl

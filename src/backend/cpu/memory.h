#pragma once

#include <algorithm>
#include <cstdlib>
#include <memory>

#include "base/error.h"
#include "base/huge_pages.h"

namespace dlop::impl::cpu {

// Aligned to 64 bytes. `std::free` takes it back.
inline void* allocate(size_t bytes) {
  void* memory = nullptr;
  if (posix_memalign(&memory, 64, std::max<size_t>(bytes, 1)) != 0) {
    fail(DLOP_OUT_OF_MEMORY, "out of memory: {} bytes were needed on cpu", bytes);
  }
  advise_huge_pages(memory, bytes);
  return memory;
}

class AlignedBytes {
 public:
  explicit AlignedBytes(size_t bytes) : memory_(allocate(bytes), std::free) {}

  char* data() const { return static_cast<char*>(memory_.get()); }

 private:
  std::unique_ptr<void, void (*)(void*)> memory_;
};

}  // namespace dlop::impl::cpu

#pragma once

#include <array>
#include <atomic>
#include <cstddef>

namespace dlop::impl {

// Large blocks of CPU workspace between runs. A context's bound calls share them, without a lock, so that
// a model's layers hold the memory of one layer and not of all.
class SpareMemory {
 public:
  // Smaller requests are for a bound call to keep for itself.
  static constexpr size_t kSmallest = size_t{1} << 20;

  SpareMemory() = default;
  SpareMemory(const SpareMemory&) = delete;
  SpareMemory& operator=(const SpareMemory&) = delete;
  ~SpareMemory();

  void* take(size_t bytes);
  // `bytes` is what was asked for.
  void give_back(void* memory, size_t bytes) noexcept;

 private:
  static constexpr size_t kSizes = 8;  // powers of two, from kSmallest

  std::array<std::array<std::atomic<void*>, 8>, kSizes> blocks_{};
  std::atomic<size_t> bytes_kept_ = 0;
};

}  // namespace dlop::impl

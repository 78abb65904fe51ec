#pragma once

#include <cstdint>
#include <iterator>
#include <random>

namespace dlop::impl::check {

// Random choices. The standard's distributions differ between libraries, and a seed must replay anywhere.
class Random {
 public:
  // Each `use` of a seed gets other numbers.
  explicit Random(uint64_t seed, uint64_t use = 0) : engine_(seed + use * 0x9e3779b97f4a7c15) {}

  uint64_t bits() { return engine_(); }
  // Both ends may come.
  int64_t between(int64_t low, int64_t high) { return low + static_cast<int64_t>(bits() % (high - low + 1)); }
  double real(double low, double high) {
    return low + (high - low) * 0x1p-53 * static_cast<double>(bits() >> 11);
  }
  bool one_in(int count) { return bits() % count == 0; }

  template <typename Items>
  auto pick(const Items& items) {
    return items[bits() % std::size(items)];
  }
  template <typename Items>
  void shuffle(Items& items) {
    for (size_t i = items.size(); i > 1; --i) std::swap(items[i - 1], items[bits() % i]);
  }

 private:
  std::mt19937_64 engine_;
};

}  // namespace dlop::impl::check

// Reads and writes the elements of a tensor of any float dtype.
#pragma once

#include <dlop/plugin.hpp>

namespace kernels {

using namespace dlop;

inline double at(const Input& x, int64_t i) {
  double value = 0;
  dispatch_float(x.dtype(), [&](auto zero) { value = Wide<decltype(zero)>(x.data<decltype(zero)>()[i]); });
  return value;
}

inline void put(const Output& y, int64_t i, double value) {
  dispatch_float(y.dtype(), [&](auto zero) {
    using T = decltype(zero);
    y.data<T>()[i] = T(static_cast<Wide<T>>(value));
  });
}

inline void add(const Output& y, int64_t i, double value) { put(y, i, at(y, i) + value); }

inline int64_t index_at(const Input& x, int64_t i) {
  return x.dtype() == dtype_of<int32_t>() ? x.data<int32_t>()[i] : x.data<int64_t>()[i];
}

template <class Formula>
void fill(const Output& y, Formula formula) {
  for (int64_t i = 0; i < y.numel(); ++i) put(y, i, formula(i));
}

inline void clear(const Output& y) {
  fill(y, [](int64_t) { return 0; });
}

}  // namespace kernels

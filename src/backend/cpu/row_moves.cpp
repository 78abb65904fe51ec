#include "backend/cpu/row_moves.h"

#include <cmath>
#include <dlop/plugin/simd/exact.hpp>
#include <limits>

#include "backend/cpu/isa.h"
#include "backend/cpu/narrow_floats.h"

namespace dlop::impl::cpu {
namespace {

template <typename T, typename R>
T narrow(R x) {
  if constexpr (std::is_integral_v<T> && !std::is_same_v<T, bool>) {
    constexpr T kLeast = std::numeric_limits<T>::min(), kMost = std::numeric_limits<T>::max();
    return std::isnan(x)                 ? 0
           : x <= static_cast<R>(kLeast) ? kLeast
           : x >= static_cast<R>(kMost)  ? kMost
                                         : static_cast<T>(x);
  } else {
    return convert<T>(x);
  }
}

template <typename R, typename T>
void load_each(const char* from, int64_t stride, int64_t count, R* to) {
  for (int64_t i = 0; i < count; ++i) to[i] = convert<R>(reinterpret_cast<const T*>(from)[i * stride]);
}

template <typename R, typename T>
void store_each(const R* from, int64_t count, char* to, int64_t stride) {
  for (int64_t i = 0; i < count; ++i) reinterpret_cast<T*>(to)[i * stride] = narrow<T>(from[i]);
}

template <typename R, Isa kIsa>
struct Moves {
  static constexpr int kBytes = static_cast<int>(kIsa);
  using V = simd::Vector<R, kBytes>;

  template <typename T>
  static void load(const char* from, int64_t stride, int64_t count, R* to) {
    if (stride != 1 || count == 1) return load_each<R, T>(from, stride, count, to);
    with_isa<kIsa>([=](auto) { convert_lanes<R, kBytes>(reinterpret_cast<const T*>(from), to, count); });
  }

  template <typename T>
  static void store(const R* from, int64_t count, char* to, int64_t stride) {
    if (stride != 1 || count == 1) return store_each<R, T>(from, count, to, stride);
    with_isa<kIsa>([=](auto) { convert_lanes<R, kBytes>(from, reinterpret_cast<T*>(to), count); });
  }

  // Four chains, to hide each step's latency.
  template <typename Combine>
  static V fold(const R* from, int64_t count, R identity, Combine combine) {
    V a = identity, b = identity, c = identity, d = identity;
    int64_t at = 0;
    for (; at + 4 * V::kLanes <= count; at += 4 * V::kLanes) {
      a = combine(a, V::load(from + at));
      b = combine(b, V::load(from + at + V::kLanes));
      c = combine(c, V::load(from + at + 2 * V::kLanes));
      d = combine(d, V::load(from + at + 3 * V::kLanes));
    }
    for (; at + V::kLanes <= count; at += V::kLanes) a = combine(a, V::load(from + at));
    if (at < count)
      b = combine(b, where(V::lane_numbers() < count - at, V::load(from + at, count - at), identity));
    return combine(combine(a, b), combine(c, d));
  }

  static double sum(const R* from, int64_t count) {
    return with_isa<kIsa>([=](auto) { return reduce_sum(fold(from, count, 0, simd::detail::Sum())); });
  }

  static double max(const R* from, int64_t count) {
    return with_isa<kIsa>([=](auto) {
      return reduce_max(fold(from, count, -std::numeric_limits<R>::infinity(), simd::detail::Max()));
    });
  }

  static void add(const R* from, int64_t count, R* to) {
    with_isa<kIsa>([=](auto) {
#pragma omp simd
      for (int64_t i = 0; i < count; ++i) to[i] += from[i];
    });
  }

  static void count_up(double start, double step, int64_t count, R* to) {
    with_isa<kIsa>([=](auto) {
      for (int i = 0; i < static_cast<int>(count); ++i) to[i] = static_cast<R>(start + i * step);
    });
  }
};

// Calls `code` with a value of the Moves for this CPU.
template <typename R, typename Code>
auto with_moves(const Code& code) {
  if (best_isa() == Isa::kAvx512) return code(Moves<R, Isa::kAvx512>());
  return best_isa() == Isa::kAvx2 ? code(Moves<R, Isa::kAvx2>()) : code(Moves<R, Isa::kSse2>());
}

template <typename R, typename Signed>
Codec<R> integer_codec(DLDataType dtype) {
  using Unsigned = std::make_unsigned_t<Signed>;
  if (dtype.code == kDLInt) return {load_each<R, Signed>, store_each<R, Signed>};
  return {load_each<R, Unsigned>, store_each<R, Unsigned>};
}

}  // namespace

template <typename R>
const RowMoves<R>& RowMoves<R>::best() {
  static const RowMoves moves =
      with_moves<R>([]<typename M>(M) { return RowMoves{M::sum, M::max, M::add, M::count_up}; });
  return moves;
}

template <typename R>
Codec<R> RowMoves<R>::codec(DLDataType dtype) {
  if (dtype.code == kDLBool) return {load_each<R, uint8_t>, store_each<R, bool>};
  if (!is_float(dtype)) {
    if (dtype.bits <= 16)
      return dtype.bits == 8 ? integer_codec<R, int8_t>(dtype) : integer_codec<R, int16_t>(dtype);
    return dtype.bits == 32 ? integer_codec<R, int32_t>(dtype) : integer_codec<R, int64_t>(dtype);
  }
  Codec<R> found{};
  with_float_type(dtype, [&]<typename T>(T) {
    found = with_moves<R>([]<typename M>(M) { return Codec<R>{M::template load<T>, M::template store<T>}; });
  });
  return found;
}

template struct RowMoves<float>;
template struct RowMoves<double>;

}  // namespace dlop::impl::cpu

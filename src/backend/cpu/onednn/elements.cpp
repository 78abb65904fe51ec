#include "backend/cpu/onednn/elements.h"

#include <immintrin.h>

#include <cmath>
#include <utility>

#include "backend/cpu/loop_nest.h"
#include "backend/cpu/narrow_floats.h"
#include "backend/cpu/onednn/plans.h"

namespace dlop::impl::cpu {
namespace {

// Each does whole vectors, and returns how many elements that was. GCC does not use F16C in loops.
[[gnu::target("avx2,f16c")]] int64_t convert_with_f16c(const F16* from, float* to, int64_t count) {
  int64_t i = 0;
  for (; i + 8 <= count; i += 8) {
    _mm256_storeu_ps(to + i, _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from + i))));
  }
  return i;
}
[[gnu::target("avx2,f16c")]] int64_t convert_with_f16c(const float* from, F16* to, int64_t count) {
  int64_t i = 0;
  for (; i + 8 <= count; i += 8) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to + i), _mm256_cvtps_ph(_mm256_loadu_ps(from + i), 0));
  }
  return i;
}

template <typename From, typename To>
void convert_run(const From* from, To* to, int64_t count) {
  int64_t done = 0;
  if constexpr (requires { convert_with_f16c(from, to, count); }) {
    if (allowed_isa() != Isa::kSse2) done = convert_with_f16c(from, to, count);
  }
  with_isa(allowed_isa(), [=](auto /*bytes*/) {
#pragma omp simd
    for (int64_t i = done; i < count; ++i) {
      if constexpr (std::is_same_v<To, int32_t>) {
        const double value = std::isnan(from[i]) ? 0 : std::nearbyint(from[i]);
        to[i] = static_cast<int32_t>(value < INT32_MIN ? INT32_MIN : value > INT32_MAX ? INT32_MAX : value);
      } else if constexpr (std::is_class_v<To>) {
        to[i].bits = convert<To>(from[i]).bits;
      } else {
        to[i] = convert<To>(from[i]);
      }
    }
  });
}

// Calls `code` with a value of the element type. Doubles serve only f64 and i32.
template <typename T, typename Code>
void with_stored_type(DLDataType dtype, const Code& code) {
  if (dtype == kI32) return code(int32_t{});
  if constexpr (std::is_same_v<T, double>) {
    code(double{});
  } else if (dtype == kF32) {
    code(float{});
  } else {
    dtype == kF16 ? code(F16{}) : code(Bf16{});
  }
}

template <typename T>
void load_run(DLDataType dtype, const void* data, int64_t first, int64_t count, T* to) {
  const auto load = [&]<typename Stored>(Stored) {
    convert_run(static_cast<const Stored*>(data) + first, to, count);
  };
  if (dtype.bits != 8) {
    with_stored_type<T>(dtype, load);
  } else if constexpr (std::is_same_v<T, float>) {
    dtype == kF8E4M3 ? load(F8E4M3{}) : load(F8E5M2{});
  }
}

void relu_run(const float* from, float* to, int64_t count) {
  with_isa(allowed_isa(), [=](auto /*bytes*/) {
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) to[i] = from[i] < 0 ? 0 : from[i];
  });
}

template <typename T>
void add_scaled(Tile<T>& total, T total_scale, const Tile<T>& term, T term_scale, int64_t count) {
  with_isa(allowed_isa(), [&](auto /*bytes*/) {
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) total[i] = total[i] * total_scale + term[i] * term_scale;
  });
}

// Does `count` elements of a row, from column `column`, which lie at `at`.
template <typename T>
void transform_tile(const Rows& from, const Rows& to, const Epilogue& epilogue, LoopNest::Offsets at,
                    int64_t column, int64_t count) {
  // These two are so cheap that a trip through a tile would double their cost.
  if (to.dtype == kF32 && from.dtype == kF32 && epilogue.is_only(DLOP_ACTIVATION_RELU)) {
    return relu_run(static_cast<const float*>(from.data) + at.from, static_cast<float*>(to.data) + at.to,
                    count);
  }
  if (to.dtype == kF32 && from.dtype != kF32 && epilogue.is_only(DLOP_ACTIVATION_NONE)) {
    return load_run(from.dtype, from.data, at.from, count, static_cast<float*>(to.data) + at.to);
  }
  Tile<T> values;
  Tile<T> term;
  load_tile(from.dtype, from.data, at.from, count, values);
  auto alpha = static_cast<T>(epilogue.alpha);
  if (epilogue.beta != 0) {
    load_tile(to.dtype, to.data, at.to, count, term);
    add_scaled(values, std::exchange(alpha, 1), term, static_cast<T>(epilogue.beta), count);
  }
  if (epilogue.bias != nullptr) {
    load_tile(to.dtype, epilogue.bias, column, count, term);
    add_scaled(values, std::exchange(alpha, 1), term, T{1}, count);
  }
  for (int64_t i = 0; alpha != 1 && i < count; ++i) values[i] *= alpha;
  activate_tile(epilogue.activation, values, count);
  store_tile(values, to.dtype, to.data, at.to, count);
}

}  // namespace

template <typename T>
void load_tile(DLDataType dtype, const void* data, int64_t first, int64_t count, Tile<T>& tile) {
  load_run(dtype, data, first, count, tile.data());
  for (; count % kTileStep != 0; ++count) tile[count] = 0;
}

template <typename T>
void store_tile(const Tile<T>& tile, DLDataType dtype, void* data, int64_t first, int64_t count) {
  with_stored_type<T>(dtype, [&]<typename Stored>(Stored) {
    convert_run(tile.data(), static_cast<Stored*>(data) + first, count);
  });
}

template void load_tile(DLDataType, const void*, int64_t, int64_t, Tile<float>&);
template void load_tile(DLDataType, const void*, int64_t, int64_t, Tile<double>&);
template void store_tile(const Tile<float>&, DLDataType, void*, int64_t, int64_t);
template void store_tile(const Tile<double>&, DLDataType, void*, int64_t, int64_t);

void transform(Launch& launch, const Rows& from, const Rows& to, const Epilogue& epilogue) {
  if (from.data == to.data && epilogue.is_only(DLOP_ACTIVATION_NONE)) return;
  const auto do_tile = to.dtype == kF64 || to.dtype == kI32 ? transform_tile<double> : transform_tile<float>;
  const bool join_rows =
      epilogue.bias == nullptr && from.row_stride == to.columns && to.row_stride == to.columns;
  const int64_t length = join_rows ? to.rows * to.columns : to.columns;
  LoopNest rows;
  rows.add({to.batches, from.batch_stride, to.batch_stride});
  if (!join_rows) rows.add({to.rows, from.row_stride, to.row_stride});
  launch.parallel_for(rows.count() * length, grain_of(epilogue.activation), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin / length, column = begin % length; begin < end; ++row, column = 0) {
      const auto at = rows.offsets(row);
      while (const int64_t count = std::min({kTile, length - column, end - begin})) {
        do_tile(from, to, epilogue, {at.from + column, at.to + column}, column, count);
        column += count;
        begin += count;
      }
    }
  });
}

}  // namespace dlop::impl::cpu

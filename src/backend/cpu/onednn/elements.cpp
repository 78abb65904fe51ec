#include "backend/cpu/onednn/elements.h"

#include <cmath>
#include <utility>

#include "backend/cpu/loop_nest.h"
#include "backend/cpu/narrow_floats.h"
#include "backend/cpu/onednn/plans.h"

namespace dlop::impl::cpu {
namespace {

template <typename From, typename To>
void convert_run(const From* from, To* to, int64_t count) {
  with_isa(allowed_isa(), [=](auto bytes) {
    if constexpr (std::is_same_v<To, int32_t>) {
#pragma omp simd
      for (int64_t i = 0; i < count; ++i) {
        const double value = std::isnan(from[i]) ? 0 : std::nearbyint(from[i]);
        to[i] = static_cast<int32_t>(value < INT32_MIN ? INT32_MIN : value > INT32_MAX ? INT32_MAX : value);
      }
    } else {
      convert_lanes<Wide<To>, bytes()>(from, to, count);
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
  if (std::is_same_v<T, float> && dtype != kI32) {
    const Matrices from = Matrices::flat(const_cast<void*>(data), dtype, first + count);
    return copy_matrix(from.part(0, first, 1, count), Matrices::flat(to, kF32, count));
  }
  with_stored_type<T>(dtype, [&]<typename Stored>(Stored) {
    convert_run(static_cast<const Stored*>(data) + first, to, count);
  });
}

template <typename T>
void add_scaled(Tile<T>& total, T total_scale, const Tile<T>& term, T term_scale, int64_t count) {
  with_isa(allowed_isa(), [&](auto /*bytes*/) {
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) total[i] = total[i] * total_scale + term[i] * term_scale;
  });
}

// The bias of each of `count` elements from this column on, which may run into further rows.
template <typename T>
void load_bias(const Matrices& to, const void* bias, int64_t column, int64_t count, Tile<T>& tile) {
  const int64_t rest = std::min(count, to.columns - column);
  load_run(to.dtype, bias, column, rest, tile.data());
  int64_t done = std::min(count, to.columns);
  if (done > rest) load_run(to.dtype, bias, 0, done - rest, tile.data() + rest);
  for (; done < count; done *= 2)
    std::copy_n(tile.begin(), std::min(done, count - done), tile.begin() + done);
}

// Does `count` elements of a row, from column `column`, which lie at `at`.
template <typename T>
void transform_tile(const Matrices& from, const Matrices& to, const Epilogue& epilogue, LoopNest::Offsets at,
                    int64_t column, int64_t count) {
  // These two need no trip through a tile.
  if (to.dtype == kF32 && from.dtype == kF32 && epilogue.activation != DLOP_ACTIVATION_NONE &&
      epilogue.is_only(epilogue.activation)) {
    return activate_run(epilogue.activation, static_cast<const float*>(from.data) + at.from,
                        static_cast<float*>(to.data) + at.to, count);
  }
  if (to.dtype == kF32 && from.dtype != kF32 && epilogue.is_only(DLOP_ACTIVATION_NONE)) {
    return load_run(from.dtype, from.data, at.from, count, static_cast<float*>(to.data) + at.to);
  }
  Tile<T> values;
  Tile<T> term;
  load_tile(from.dtype, from.data, at.from, count, values);
  auto alpha = static_cast<T>(epilogue.alpha);
  if (epilogue.beta != 0) {
    load_tile(to.dtype, to.moved(epilogue.offsets.addend).data, at.to, count, term);
    add_scaled(values, std::exchange(alpha, 1), term, static_cast<T>(epilogue.beta), count);
  }
  if (epilogue.bias != nullptr) {
    load_bias(to, epilogue.bias, column % to.columns, count, term);
    add_scaled(values, std::exchange(alpha, 1), term, T{1}, count);
  }
  for (int64_t i = 0; alpha != 1 && i < count; ++i) values[i] *= alpha;
  if (epilogue.offsets.before != 0) {
    // The activation gets the value as it was rounded, which is what its gradient will get.
    void* before = to.moved(epilogue.offsets.before).data;
    store_tile(values, to.dtype, before, at.to, count);
    load_tile(to.dtype, before, at.to, count, values);
  }
  activate_run(epilogue.activation, values.data(), values.data(), count);
  store_tile(values, to.dtype, to.data, at.to, count);
}

// Without its sign, a NaN is above infinity as an integer.
template <typename Bits>
bool any_above(Bits infinity, const void* data, int64_t count) {
  return with_isa(allowed_isa(), [=](auto /*bytes*/) {
    Bits most = 0;
    for (int64_t i = 0; i < count; ++i)
      most = std::max<Bits>(most, static_cast<const Bits*>(data)[i] & std::numeric_limits<Bits>::max());
    return most > infinity;
  });
}

// The elements of a transform in one row-major order, of which any range can be done.
class Pass {
 public:
  Pass(const Matrices& from, const Matrices& to, const Epilogue& epilogue)
      : from_(from), to_(to), epilogue_(epilogue), length_(to.columns) {
    rows_.add({to.batches, from.batch_stride, to.batch_stride});
    rows_.add({to.rows, from.row_stride, to.row_stride});
    // Rows, and then matrices, that follow one another are one longer row.
    while (rows_.depth() > 0 && rows_.inner().from == length_ && rows_.inner().to == length_)
      length_ *= rows_.remove(rows_.depth() - 1).size;
  }

  // 0 if it would change nothing.
  int64_t count() const {
    const bool in_place = from_.data == to_.data && from_.dtype == to_.dtype;
    return in_place && epilogue_.is_only(DLOP_ACTIVATION_NONE) ? 0 : rows_.count() * length_;
  }

  void operator()(int64_t begin, int64_t end) const {
    const auto do_tile =
        to_.dtype == kF64 || to_.dtype == kI32 ? transform_tile<double> : transform_tile<float>;
    for (int64_t row = begin / length_, column = begin % length_; begin < end; ++row, column = 0) {
      const auto at = rows_.offsets(row);
      while (const int64_t count = std::min({kTile, length_ - column, end - begin})) {
        do_tile(from_, to_, epilogue_, {at.from + column, at.to + column}, column, count);
        column += count;
        begin += count;
      }
    }
  }

 private:
  const Matrices& from_;
  const Matrices& to_;
  const Epilogue& epilogue_;
  int64_t length_;
  LoopNest rows_;
};

}  // namespace

template <typename T>
void load_tile(DLDataType dtype, const void* data, int64_t first, int64_t count, Tile<T>& tile) {
  load_run(dtype, data, first, count, tile.data());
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

bool has_nan(DLDataType dtype, const void* data, int64_t count) {
  if (dtype == kF32) return any_above<int32_t>(0x7f800000, data, count);
  return any_above<int16_t>(dtype == kF16 ? 0x7c00 : 0x7f80, data, count);
}

void transform(Launch& launch, const Matrices& from, const Matrices& to, const Epilogue& epilogue) {
  const Pass pass(from, to, epilogue);
  launch.parallel_for(pass.count(), grain_of(epilogue.activation), std::cref(pass));
}

void transform_matrix(const Matrices& from, const Matrices& to, const Epilogue& epilogue) {
  const Pass pass(from, to, epilogue);
  pass(0, pass.count());
}

}  // namespace dlop::impl::cpu

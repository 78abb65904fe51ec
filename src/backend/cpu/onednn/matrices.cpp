#include "backend/cpu/onednn/matrices.h"

#include "backend/cpu/onednn/lanes.h"
#include "backend/cpu/onednn/plans.h"
#include "backend/cpu/transpose.h"

namespace dlop::impl::cpu {
namespace {

// Lines of dense elements, so many apart.
template <typename From, typename To>
struct Copy {
  // A last vector that would pass the end is moved back instead, and copies some elements again.
  template <int kBytes>
  void straight() const {
    constexpr int64_t kLanes = kBytes / sizeof(To);
    if (length < kLanes) {
      if constexpr (kBytes > 16) return straight<kBytes / 2>();
      return one_by_one(to_apart, 1);
    }
    for (int64_t line = 0; line < lines; ++line) {
      const auto move = [source = from + line * from_apart, target = to + line * to_apart](int64_t at) {
        Vector<To, kBytes> lanes;
        load_lanes(source + at, lanes);
        store_lanes(lanes, target + at);
      };
      for (int64_t at = 0, last = length - kLanes; at < last; at += kLanes) move(at);
      move(length - kLanes);
    }
  }

  template <int kBytes>
  void crosswise() const {
    constexpr int64_t kSide = kBytes / sizeof(To);
    if (kSide > 16 || lines < kSide || length < kSide) {
      if constexpr (kBytes > 16) return crosswise<kBytes / 2>();
      return one_by_one(1, to_apart);
    }
    if constexpr (kSide <= 16) {
      // The side whose lines lie further apart is the one to go through in order.
      const bool read_in_order = from_apart >= to_apart;
      const int64_t outer = read_in_order ? lines : length;
      const int64_t inner = read_in_order ? length : lines;
      for (int64_t i = 0; i < outer; i += kSide) {
        for (int64_t j = 0; j < inner; j += kSide) {
          square<kBytes>(std::min(read_in_order ? i : j, lines - kSide),
                         std::min(read_in_order ? j : i, length - kSide), std::make_index_sequence<kSide>{});
        }
      }
    }
  }

  template <int kBytes, size_t... kLane>
  void square(int64_t line, int64_t at, std::index_sequence<kLane...> lanes) const {
    Vector<To, kBytes> rows[sizeof...(kLane)];
    const From* source = from + line * from_apart + at;
    To* target = to + at * to_apart + line;
    (load_lanes(source + static_cast<int64_t>(kLane) * from_apart, rows[kLane]), ...);
    transpose_vectors(rows, lanes);
    (store_lanes(rows[kLane], target + static_cast<int64_t>(kLane) * to_apart), ...);
  }

  void one_by_one(int64_t line_step, int64_t step) const {
    for (int64_t line = 0; line < lines; ++line) {
      for (int64_t at = 0; at < length; ++at)
        to[line * line_step + at * step] = convert<To>(from[line * from_apart + at]);
    }
  }

  const From* from;
  To* to;
  int64_t lines;
  int64_t length;
  int64_t from_apart;
  int64_t to_apart;
};

template <typename From, typename To>
void copy_as(const Matrices& from, const Matrices& to) {
  const bool straight = to.has_dense_rows();
  const Copy<From, To> given{static_cast<const From*>(from.data),
                             static_cast<To*>(to.data),
                             from.rows,
                             from.columns,
                             from.row_stride,
                             straight ? to.row_stride : to.column_stride};
  with_isa(allowed_isa(), [&](auto bytes) {
    const Copy<From, To> copy = given;  // which no store can change
    straight ? copy.template straight<bytes()>() : copy.template crosswise<bytes()>();
  });
}

}  // namespace

void copy_matrix(const Matrices& from, const Matrices& to) {
  if (!from.has_dense_rows()) return copy_matrix(from.transposed(), to.transposed());
  if (from.dtype == to.dtype) {
    const int bits = to.dtype.bits;
    return (bits == 64   ? copy_as<double, double>
            : bits == 32 ? copy_as<float, float>
            : bits == 16 ? copy_as<uint16_t, uint16_t>
                         : copy_as<uint8_t, uint8_t>)(from, to);
  }
  (from.dtype == kBf16     ? copy_as<Bf16, float>
   : from.dtype == kF16    ? copy_as<F16, float>
   : from.dtype == kF8E4M3 ? copy_as<F8E4M3, float>
   : from.dtype == kF8E5M2 ? copy_as<F8E5M2, float>
   : from.dtype == kI8     ? copy_as<int8_t, uint32_t>
                           : copy_as<uint8_t, uint32_t>)(from, to);
}

}  // namespace dlop::impl::cpu

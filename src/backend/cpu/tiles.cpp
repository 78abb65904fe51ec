#include "backend/cpu/tiles.h"

#include "backend/cpu/isa.h"
#include "backend/cpu/narrow_floats.h"

namespace dlop::impl::cpu {
namespace {

template <typename To, typename From>
void convert_run(To* __restrict to, int64_t to_stride, const From* __restrict from, int64_t from_stride,
                 int64_t count) {
  for (int64_t i = 0; i < count; ++i) to[i * to_stride] = convert<To>(from[i * from_stride]);
}

}  // namespace

void TiledTensor::gather(int64_t begin, int64_t count, void* tile) const {
  with_float_type(dtype, [&]<typename T>(T) {
    auto* const wide = static_cast<Wide<T>*>(tile);
    const int64_t stride = loops.inner().from;
    with_isa(best_isa(), [&](auto bytes) {
      loops.for_each_run(begin, begin + count, [&](LoopNest::Offsets at, int64_t length) {
        const T* from = reinterpret_cast<const T*>(data) + at.from;
        Wide<T>* to = wide + (at.to - begin);
        if (stride == 1) return convert_lanes<Wide<T>, decltype(bytes)::value>(from, to, length);
        if (stride != 0) return convert_run(to, 1, from, stride, length);
        std::fill_n(to, length, convert<Wide<T>>(*from));
      });
    });
    // A real element, since a made-up one might send a function down its slow path.
    std::fill(wide + count, wide + divide_up(count, DLOP_TILE_STEP) * DLOP_TILE_STEP, wide[0]);
  });
}

void TiledTensor::scatter(int64_t begin, int64_t count, const void* tile) const {
  with_float_type(dtype, [&]<typename T>(T) {
    const int64_t stride = loops.inner().from;
    with_isa(best_isa(), [&](auto bytes) {
      loops.for_each_run(begin, begin + count, [&](LoopNest::Offsets at, int64_t length) {
        const Wide<T>* from = static_cast<const Wide<T>*>(tile) + (at.to - begin);
        T* to = reinterpret_cast<T*>(data) + at.from;
        if (stride == 1) return convert_lanes<Wide<T>, decltype(bytes)::value>(from, to, length);
        convert_run(to, stride, from, 1, length);
      });
    });
  });
}

}  // namespace dlop::impl::cpu

// Passes over elements of any dtype. They work on tiles of floats or doubles that stay in the first cache.
#pragma once

#include "backend/backend.h"

namespace dlop::impl::cpu {

inline constexpr int64_t kTile = 512;
// Work on a tile runs on to a multiple of this, so an element's result does not depend on its place.
inline constexpr int64_t kTileStep = 16;

template <typename T>
struct alignas(64) Tile : std::array<T, kTile> {};

// Converts `count` elements from index `first` on, and puts zeros up to the next step.
template <typename T>
void load_tile(DLDataType dtype, const void* data, int64_t first, int64_t count, Tile<T>& tile);
// An i32 gets the nearest value that it can hold.
template <typename T>
void store_tile(const Tile<T>& tile, DLDataType dtype, void* data, int64_t first, int64_t count);

template <typename T>
void activate_tile(DlopActivation activation, Tile<T>& tile, int64_t count);

// A batch of matrices with dense rows. Strides are in elements.
struct Rows {
  static Rows flat(void* data, DLDataType dtype, int64_t count) {
    return {data, dtype, 1, 1, count, count, count};
  }
  // The same shape, dense, in workspace.
  Rows scratch(Launch& launch, DLDataType type) const {
    return {launch.scratch(type, {{batches, rows, columns}}).data,
            type,
            batches,
            rows,
            columns,
            rows * columns,
            columns};
  }

  void* data;
  DLDataType dtype;
  int64_t batches;
  int64_t rows;
  int64_t columns;
  int64_t batch_stride;
  int64_t row_stride;
};

struct Epilogue {
  bool is_only(DlopActivation which) const {
    return alpha == 1 && beta == 0 && bias == nullptr && activation == which;
  }

  double alpha = 1;
  double beta = 0;
  const void* bias = nullptr;  // one for each column, of the dtype of `to`
  DlopActivation activation = DLOP_ACTIVATION_NONE;
};

// to = activation(alpha * from + beta * to + bias), between any dtypes. `from` may be `to`.
void transform(Launch& launch, const Rows& from, const Rows& to, const Epilogue& epilogue = {});

// The least elements that are worth a thread's start.
inline int64_t grain_of(DlopActivation activation) {
  return activation > DLOP_ACTIVATION_RELU ? 4096 : 16384;
}

}  // namespace dlop::impl::cpu

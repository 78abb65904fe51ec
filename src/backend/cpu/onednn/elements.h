// Passes over elements of any dtype. They work on tiles of floats or doubles that stay in the first cache.
#pragma once

#include "backend/cpu/onednn/matrices.h"

namespace dlop::impl::cpu {

inline constexpr int64_t kTile = 512;

template <typename T>
struct alignas(64) Tile : std::array<T, kTile> {};

// Converts `count` elements from index `first` on.
template <typename T>
void load_tile(DLDataType dtype, const void* data, int64_t first, int64_t count, Tile<T>& tile);
// An i32 gets the nearest value that it can hold.
template <typename T>
void store_tile(const Tile<T>& tile, DLDataType dtype, void* data, int64_t first, int64_t count);

// `from` may be `to`.
template <typename T>
void activate_run(DlopActivation activation, const T* from, T* to, int64_t count);

struct Epilogue {
  bool is_only(DlopActivation which) const {
    return alpha == 1 && beta == 0 && bias == nullptr && activation == which && offsets.before == 0;
  }
  // The same for the columns from this one on, in a result of this dtype.
  Epilogue from(int64_t column, DLDataType dtype) const {
    Epilogue moved = *this;
    if (bias != nullptr) moved.bias = static_cast<const char*>(bias) + column * element_bytes(dtype);
    return moved;
  }

  double alpha = 1;
  double beta = 0;
  const void* bias = nullptr;  // one for each column, of the dtype of `to`
  DlopActivation activation = DLOP_ACTIVATION_NONE;
  GemmOffsets offsets;  // from `to`
};

// to = activation(alpha * from + beta * to + bias), between any dtypes and on dense rows. `from` may be `to`.
void transform(Launch& launch, const Matrices& from, const Matrices& to, const Epilogue& epilogue = {});
// The same on this thread.
void transform_matrix(const Matrices& from, const Matrices& to, const Epilogue& epilogue);

// For f32, f16 and bf16.
bool has_nan(DLDataType dtype, const void* data, int64_t count);

// Whether a sum may be stored as this dtype before the activation, with no change to the result.
inline bool may_round_before(DlopActivation activation, DLDataType dtype) {
  return activation <= DLOP_ACTIVATION_RELU || dtype == kF32;
}

// The least elements that are worth a thread's start.
inline int64_t grain_of(DlopActivation activation) {
  return activation > DLOP_ACTIVATION_RELU ? 4096 : 16384;
}

}  // namespace dlop::impl::cpu

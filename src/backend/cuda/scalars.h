// Elements whose dtype a kernel learns as it runs. All its threads take the same branch, which costs little
// beside the memory's latency and saves an instance for each pair of dtypes.
#pragma once

#include <cmath>
#include <dlop/plugin/half.hpp>

#include "backend/cuda/grid.h"

namespace dlop::impl::cuda {

DLOP_DEVICE float from_e4m3(uint8_t bits) {
  // Shifted into an f16, whose exponent's bias is greater by 8.
  const auto half =
      static_cast<uint16_t>((bits & 0x7f) == 0x7f ? 0x7e00 : (bits & 0x80) << 8 | (bits & 0x7f) << 7);
  return detail::bit_cast<f16>(half) * 256.0F;
}

// Takes the dtypes of a GEMM.
template <typename T>
DLOP_DEVICE T load(DLDataType dtype, const void* data, int64_t i) {
  if (dtype.code == kDLBfloat) return static_cast<const bf16*>(data)[i];
  if (dtype.bits == 16) return static_cast<const f16*>(data)[i];
  if (dtype.bits == 64) return static_cast<T>(static_cast<const double*>(data)[i]);
  if (dtype.code == kDLFloat) return static_cast<const float*>(data)[i];
  if (dtype.bits == 32) return static_cast<T>(static_cast<const int32_t*>(data)[i]);
  const uint8_t byte = static_cast<const uint8_t*>(data)[i];
  if (dtype.code == kDLUInt) return byte;
  if (dtype.code == kDLInt) return static_cast<int8_t>(byte);
  if (dtype.code == kDLFloat8_e4m3fn) return from_e4m3(byte);
  return detail::bit_cast<f16>(static_cast<uint16_t>(byte << 8));
}

// Takes the floats, and i32, which gets the nearest value that it can hold.
template <typename T>
DLOP_DEVICE void store(DLDataType dtype, void* data, int64_t i, T value) {
  if (dtype.code == kDLBfloat) {
    static_cast<bf16*>(data)[i] = bf16(static_cast<float>(value));
  } else if (dtype.bits == 16) {
    static_cast<f16*>(data)[i] = f16(static_cast<float>(value));
  } else if (dtype.bits == 64) {
    static_cast<double*>(data)[i] = value;
  } else if (dtype.code == kDLFloat) {
    static_cast<float*>(data)[i] = static_cast<float>(value);
  } else {
    const double whole = std::isnan(value) ? 0 : std::rint(value);
    static_cast<int32_t*>(data)[i] = static_cast<int32_t>(std::fmin(std::fmax(whole, -0x1p31), 0x1p31 - 1));
  }
}

}  // namespace dlop::impl::cuda

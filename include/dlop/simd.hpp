// Vector code for the CPU, written once for SSE2, AVX2, AVX-512 and any other. docs/simd.md is its reference.
#ifndef DLOP_SIMD_HPP_
#define DLOP_SIMD_HPP_

#include <dlop/plugin.hpp>
#include <dlop/plugin/simd/rows.hpp>
#include <dlop/plugin/simd/trigonometric.hpp>

#endif  // DLOP_SIMD_HPP_

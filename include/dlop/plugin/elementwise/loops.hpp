// Compiles a graph's loops for each instruction set, and picks this CPU's.
// IWYU pragma: private, include <dlop/elementwise.hpp>
#ifndef DLOP_PLUGIN_ELEMENTWISE_LOOPS_HPP_
#define DLOP_PLUGIN_ELEMENTWISE_LOOPS_HPP_

#include <dlop/plugin/cpu.h>

#include <dlop/plugin/elementwise/graph.hpp>
#include <dlop/plugin/simd/trigonometric.hpp>

// Fused, a * a - b * b is not 0 when a == b, and its root may be NaN. Clang fuses only within an expression.
#ifdef __clang__
#define DLOP_NO_FMA_
#else
#define DLOP_NO_FMA_ , optimize("fp-contract=off")
#endif

#define DLOP_ISA_ portable
#define DLOP_BYTES_ 16
#define DLOP_TARGET_ unused
#include <dlop/plugin/elementwise/lanes.hpp>

#ifdef DLOP_AVX2
#define DLOP_ISA_ avx2
#define DLOP_BYTES_ 32
#define DLOP_TARGET_ DLOP_TARGET_32_
#include <dlop/plugin/elementwise/lanes.hpp>

#define DLOP_ISA_ avx512
#define DLOP_BYTES_ 64
#define DLOP_TARGET_ DLOP_TARGET_64_
#include <dlop/plugin/elementwise/lanes.hpp>
#endif

namespace dlop::detail {

template <class Program, class T>
DlopTileLoop widest_loop() {
#ifdef DLOP_AVX2
  if (vector_bytes() == 64) return avx512::Loop<Program, T>::run;
  if (vector_bytes() == 32) return avx2::Loop<Program, T>::run;
#endif
  return portable::Loop<Program, T>::run;
}

template <class Program>
const DlopElementwise& compiled() {
  static const DlopElementwise function{sizeof function,
                                        widest_loop<Program, float>(),
                                        widest_loop<Program, double>(),
                                        nullptr,
                                        Program::kGraph.nodes,
                                        Program::kGraph.results,
                                        Program::kGraph.size,
                                        Program::kInputs,
                                        Program::kOutputs,
                                        Program::kAttrs};
  return function;
}

}  // namespace dlop::detail

#endif  // DLOP_PLUGIN_ELEMENTWISE_LOOPS_HPP_

// Compiles a graph's loops for each instruction set, and picks this CPU's.
// IWYU pragma: private, include <dlop/elementwise.hpp>
#ifndef DLOP_PLUGIN_ELEMENTWISE_LOOPS_HPP_
#define DLOP_PLUGIN_ELEMENTWISE_LOOPS_HPP_

#include <dlop/plugin/cpu.h>

#include <dlop/plugin/elementwise/graph.hpp>
#include <dlop/plugin/elementwise/steps.hpp>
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

#ifdef DLOP_AVX2
#define DLOP_WIDEST_(...)                       \
  (vector_bytes() == 64   ? avx512::__VA_ARGS__ \
   : vector_bytes() == 32 ? avx2::__VA_ARGS__   \
                          : portable::__VA_ARGS__)
#else
#define DLOP_WIDEST_(...) portable::__VA_ARGS__
#endif

template <class Program, class T>
DlopTileLoop widest_loop() {
  return DLOP_WIDEST_(Loop<Program, T>::run);
}

template <class Program, class Element>
DlopTileLoop widest_pass() {
  return DLOP_WIDEST_(Pass<Program, Element>::run);
}

// Its context is a Steps.
template <class T, uint64_t kOpcodes = ~uint64_t{0}>
DlopTileLoop widest_interpreter() {
  return DLOP_WIDEST_(Interpreter<T, kOpcodes>::run);
}
#undef DLOP_WIDEST_

template <class Program>
constexpr uint64_t opcodes_of() {
  uint64_t used = 0;
  for (int32_t i = 0; i < Program::kGraph.size; ++i) used |= uint64_t{1} << Program::kGraph.nodes[i].opcode;
  return used;
}

template <class Program>
DlopElementwise described(DlopTileLoop loop_f32, DlopTileLoop loop_f64) {
  return {sizeof(DlopElementwise),
          loop_f32,
          loop_f64,
          nullptr,
          Program::kGraph.nodes,
          Program::kGraph.results,
          Program::kGraph.size,
          Program::kInputs,
          Program::kOutputs,
          Program::kAttrs};
}

template <class Program>
const DlopPass* compiled_pass() {
  static const DlopElementwise function =
      described<Program>(widest_pass<Program, float>(), widest_pass<Program, float>());
  static const DlopPass pass{sizeof pass, &function, widest_pass<Program, bf16>(), Program::kUses};
  return &pass;
}

template <class Program>
const DlopElementwise& compiled() {
  static const DlopElementwise function = [] {
    if constexpr (is_worth_compiling(Program::kGraph.nodes, Program::kGraph.size)) {
      return described<Program>(widest_loop<Program, float>(), widest_loop<Program, double>());
    } else {
      constexpr uint64_t kUsed = opcodes_of<Program>();
      DlopElementwise made =
          described<Program>(widest_interpreter<float, kUsed>(), widest_interpreter<double, kUsed>());
      made.context = new Steps(made);
      return made;
    }
  }();
  return function;
}

}  // namespace dlop::detail

#endif  // DLOP_PLUGIN_ELEMENTWISE_LOOPS_HPP_

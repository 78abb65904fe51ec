// A graph as a loop over vectors, for one instruction set. loops.hpp includes this once for each, with:
//   DLOP_ISA_      the namespace to define
//   DLOP_BYTES_    the size of a vector
//   DLOP_TARGET_   the attributes of every function here. GCC fixes the form of a vector comparison before it
//                  inlines, so one set of templates cannot serve all instruction sets.
// IWYU pragma: private, include <dlop/elementwise.hpp>

namespace dlop::detail::DLOP_ISA_ {

using F32 = float __attribute__((vector_size(DLOP_BYTES_)));
using F64 = double __attribute__((vector_size(DLOP_BYTES_)));
using Bits = uint64_t __attribute__((vector_size(DLOP_BYTES_)));

#define DLOP_LANES_ inline __attribute__((always_inline, DLOP_TARGET_))

// The vector layer's functions. The compiler inlines them until a long graph has grown too much.
#define DLOP_FUNCTION_(name, parameters, ...)                              \
  template <class V>                                                       \
  inline __attribute__((flatten, DLOP_TARGET_)) V name parameters {        \
    using Whole = simd::Vector<std::decay_t<decltype(a[0])>, DLOP_BYTES_>; \
    return simd::name(__VA_ARGS__).raw;                                    \
  }
#define DLOP_OF_ONE_(name, OPCODE) DLOP_FUNCTION_(name, (V a), Whole(a))
#define DLOP_OF_TWO_(name) DLOP_FUNCTION_(name, (V a, V b), Whole(a), Whole(b))
DLOP_LIBM_FUNCTIONS_(DLOP_OF_ONE_)
DLOP_OF_ONE_(sqrt, SQRT)
DLOP_OF_ONE_(rint, RINT)
DLOP_OF_ONE_(floor, FLOOR)
DLOP_OF_ONE_(ceil, CEIL)
DLOP_OF_ONE_(trunc, TRUNC)
DLOP_OF_TWO_(pow)
DLOP_OF_TWO_(atan2)
DLOP_OF_TWO_(hypot)
DLOP_OF_TWO_(fmod)
#undef DLOP_OF_ONE_
#undef DLOP_OF_TWO_
#undef DLOP_FUNCTION_

// A bool is a lane of all ones or all zeros. Operands that the opcode lacks are ignored.
template <DlopOpcode Opcode, class V>
DLOP_LANES_ V apply([[maybe_unused]] V a, [[maybe_unused]] V b, [[maybe_unused]] V c) {
  [[maybe_unused]] const Bits sign = Bits(-V{});
#define DLOP_CASE_(OPCODE, result) \
  if constexpr (Opcode == DLOP_OPCODE_##OPCODE) return V(result);
#define DLOP_CALL_(name, OPCODE) DLOP_CASE_(OPCODE, name(a))
  DLOP_CASE_(WHERE, (Bits(a) & Bits(b)) | (~Bits(a) & Bits(c)))
  DLOP_CASE_(LESS, a < b)
  DLOP_CASE_(LESS_EQUAL, a <= b)
  DLOP_CASE_(EQUAL, a == b)
  DLOP_CASE_(NOT, ~Bits(a))
  DLOP_CASE_(AND, Bits(a) & Bits(b))
  DLOP_CASE_(OR, Bits(a) | Bits(b))
  DLOP_CASE_(ADD, a + b)
  DLOP_CASE_(SUBTRACT, a - b)
  DLOP_CASE_(MULTIPLY, a * b)
  DLOP_CASE_(DIVIDE, a / b)
  DLOP_CASE_(FMOD, fmod(a, b))
  DLOP_CASE_(COPYSIGN, (Bits(a) & ~sign) | (Bits(b) & sign))
  DLOP_CASE_(POW, pow(a, b))
  DLOP_CASE_(ATAN2, atan2(a, b))
  DLOP_CASE_(HYPOT, hypot(a, b))
  DLOP_CASE_(NEGATE, -a)
  DLOP_CASE_(FABS, Bits(a) & ~sign)
  DLOP_CALL_(rint, RINT)
  DLOP_CALL_(floor, FLOOR)
  DLOP_CALL_(ceil, CEIL)
  DLOP_CALL_(trunc, TRUNC)
  DLOP_CALL_(sqrt, SQRT)
  DLOP_LIBM_FUNCTIONS_(DLOP_CALL_)
#undef DLOP_CALL_
#undef DLOP_CASE_
}

// No template here is instantiated for each node, nor has all the nodes as arguments, and a long graph is cut
// into functions of kPiece steps. So compile time grows only as the graph does.
template <class Program, class T>
struct Loop {
  using V = std::conditional_t<sizeof(T) == 4, F32, F64>;
  static constexpr int kConstants = Program::kInputs + Program::kAttrs;
  static constexpr int kSteps = Program::kGraph.first_step;
  static constexpr int kEnd = Program::kGraph.size;
  static constexpr bool kIsShort = kEnd <= 256;  // the most terms that Clang takes in a fold
  static constexpr int kPiece = DLOP_MAX_NODES / 256;

  __attribute__((DLOP_TARGET_ DLOP_NO_FMA_)) static DlopStatus run(void*, const void* const* inputs,
                                                                   void* const* outputs, const double* attrs,
                                                                   int64_t count) {
    // Copies, which no store can change, so that they stay in registers.
    const T* from[Program::kInputs];
    T* to[Program::kOutputs];
    for (int i = 0; i < Program::kInputs; ++i) from[i] = static_cast<const T*>(inputs[i]);
    for (int i = 0; i < Program::kOutputs; ++i) to[i] = static_cast<T*>(outputs[i]);
    V values[kEnd];
    set_attrs(values, attrs, Indices<Program::kAttrs>());
    if constexpr (kIsShort) {
      set_constants(values, Indices<kSteps - kConstants>());
    } else {
      for (int i = kConstants; i < kSteps; ++i)
        values[i] = static_cast<T>(Program::kGraph.nodes[i].constant) - V{};
    }
    for (int64_t at = 0; at < count; at += sizeof(V) / sizeof(T)) {
      load(values, from, at, Indices<Program::kInputs>());
      if constexpr (kIsShort) {
        compute<kSteps>(values, Indices<kEnd - kSteps>());
      } else {
        compute_pieces(values, Indices<(kEnd - kSteps + kPiece - 1) / kPiece>());
      }
      store(values, to, at, Indices<Program::kOutputs>());
    }
    return DLOP_OK;
  }

 private:
  template <int... I>
  static DLOP_LANES_ void set_attrs([[maybe_unused]] V* values, [[maybe_unused]] const double* attrs,
                                    Each<I...>) {
    ((values[Program::kInputs + I] = static_cast<T>(attrs[I]) - V{}), ...);
  }

  template <int... I>
  static DLOP_LANES_ void set_constants([[maybe_unused]] V* values, Each<I...>) {
    ((values[kConstants + I] = static_cast<T>(NodeOf<Program, kConstants + I>::kConstant) - V{}), ...);
  }

  template <int... I>
  static DLOP_LANES_ void load(V* values, const T* const* from, int64_t at, Each<I...>) {
    (__builtin_memcpy(&values[I], from[I] + at, sizeof(V)), ...);
  }

  template <int First, int... I>
  static DLOP_LANES_ void compute([[maybe_unused]] V* values, Each<I...>) {
    ((values[First + I] = apply<NodeOf<Program, First + I>::kOpcode>(values[NodeOf<Program, First + I>::kA],
                                                                     values[NodeOf<Program, First + I>::kB],
                                                                     values[NodeOf<Program, First + I>::kC])),
     ...);
  }

  template <int First>
  __attribute__((noinline, DLOP_TARGET_ DLOP_NO_FMA_)) static void compute_piece(V* values) {
    compute<First>(values, Indices<(kEnd - First < kPiece ? kEnd - First : kPiece)>());
  }

  template <int... I>
  static DLOP_LANES_ void compute_pieces([[maybe_unused]] V* values, Each<I...>) {
    (compute_piece<kSteps + I * kPiece>(values), ...);
  }

  template <int... I>
  static DLOP_LANES_ void store(const V* values, T* const* to, int64_t at, Each<I...>) {
    (__builtin_memcpy(to[I] + at, &values[Program::kGraph.results[I]], sizeof(V)), ...);
  }
};

#undef DLOP_LANES_

}  // namespace dlop::detail::DLOP_ISA_

#undef DLOP_ISA_
#undef DLOP_BYTES_
#undef DLOP_TARGET_

// The one table of the functions that a generated op computes with. Tracing, derivatives, vector loops, CUDA
// source and Python's reader are all made from it. To add a function, give it a number in elementwise.h, a
// vector form in dlop::simd, and an entry here.
//
// An entry has the function's name in C; its opcode; its cost, in vector additions; its traits; and the share
// of `g`, the gradient of y = f(a, b), that goes to each operand.
// IWYU pragma: private, include <dlop/elementwise.hpp>
#ifndef DLOP_PLUGIN_ELEMENTWISE_OPCODES_HPP_
#define DLOP_PLUGIN_ELEMENTWISE_OPCODES_HPP_

#include <dlop/plugin/elementwise.h>

// clang-format off
#define DLOP_FUNCTIONS_OF_ONE_(X)                                               \
  X(fabs,  FABS,  1,  0,                  g * sign_of(a))                       \
  X(rint,  RINT,  1,  kSteps,             g)                                    \
  X(floor, FLOOR, 1,  kSteps,             g)                                    \
  X(ceil,  CEIL,  1,  kSteps,             g)                                    \
  X(trunc, TRUNC, 1,  kSteps,             g)                                    \
  X(sqrt,  SQRT,  6,  0,                  g / (2 * y))                          \
  X(cbrt,  CBRT,  48, 0,                  g / (3 * y * y))                      \
  X(exp,   EXP,   16, kGrows | kFlattens, g * y)                                \
  X(exp2,  EXP2,  16, kGrows | kFlattens, g * y * kLn2)                         \
  X(expm1, EXPM1, 24, kGrows | kFlattens, g * exp(a))                           \
  X(log,   LOG,   24, 0,                  g / a)                                \
  X(log2,  LOG2,  24, 0,                  g / (a * kLn2))                       \
  X(log10, LOG10, 24, 0,                  g / (a * kLn10))                      \
  X(log1p, LOG1P, 32, 0,                  g / (1 + a))                          \
  X(sin,   SIN,   32, 0,                  g * cos(a))                           \
  X(cos,   COS,   32, 0,                  -g * sin(a))                          \
  X(tan,   TAN,   40, 0,                  g * (1 + y * y))                      \
  X(asin,  ASIN,  40, 0,                  g / sqrt((1 - a) * (1 + a)))          \
  X(acos,  ACOS,  40, 0,                  -g / sqrt((1 - a) * (1 + a)))         \
  X(atan,  ATAN,  24, kFlattens,          g / (1 + a * a))                      \
  X(sinh,  SINH,  32, kGrows,             g * cosh(a))                          \
  X(cosh,  COSH,  24, kGrows,             g * sinh(a))                          \
  X(tanh,  TANH,  24, kFlattens,          g * (1 - y * y))                      \
  X(asinh, ASINH, 48, 0,                  g / hypot(a, 1))                      \
  X(acosh, ACOSH, 48, 0,                  g / (sqrt(a - 1) * sqrt(a + 1)))      \
  X(atanh, ATANH, 40, 0,                  g / ((1 - a) * (1 + a)))              \
  X(erf,   ERF,   24, kFlattens,          g * kTwoOverRootPi * exp(-(a * a)))   \
  X(erfc,  ERFC,  64, kFlattens,          g * -kTwoOverRootPi * exp(-(a * a)))

#define DLOP_FUNCTIONS_OF_TWO_(X)                                                                     \
  X(fmod,     FMOD,     200, 0,         g,                                -g * rint((a - y) / b))     \
  X(copysign, COPYSIGN, 1,   kSignOnly, g * copysign(1, b) * sign_of(a),  g)                          \
  X(pow,      POW,      100, kGrows | kFlattens, g * where(b == 0, 0, b * pow(a, b - 1)),             \
                                                 g * where(a == 0 && b >= 0, 0, y * log(a)))          \
  X(atan2,    ATAN2,    24,  kFlattens, g * over_square(b, hypot(a, b)),  g * over_square(-a, hypot(a, b))) \
  X(hypot,    HYPOT,    16,  0,         g * where(y == 0, 0, a / y),      g * where(y == 0, 0, b / y))

#define DLOP_OPERATORS_(X)                       \
  X(+, ADD,      1, kLinear, g,     g)           \
  X(-, SUBTRACT, 1, kLinear, g,     -g)          \
  X(*, MULTIPLY, 1, kGrows,  g * b, g * a)       \
  X(/, DIVIDE,   4, 0,       g / b, -(g / b) * y)
// clang-format on

namespace dlop::detail {

inline constexpr DlopOpcode kNumOpcodes = DLOP_OPCODE_ERFC + 1;

enum Trait {
  kLinear = 1,
  kSteps = 2,     // its slope is 0
  kSignOnly = 4,  // its slope in the second operand is 0
  kGrows = 8,     // its slope overflows when its value or its operand does
  kFlattens = 16  // its slope is 0 at some infinity
};

struct Facts {
  int cost;  // 0 if the table lacks the opcode
  int traits;
};

constexpr Facts facts_of(DlopOpcode opcode) {
#define DLOP_CASE_(name, OPCODE, cost, traits, ...) \
  case DLOP_OPCODE_##OPCODE:                        \
    return {cost, traits};
  // NOLINTBEGIN(bugprone-branch-clone)
  switch (opcode) {
    DLOP_FUNCTIONS_OF_ONE_(DLOP_CASE_)
    DLOP_FUNCTIONS_OF_TWO_(DLOP_CASE_)
    DLOP_OPERATORS_(DLOP_CASE_)
    DLOP_CASE_(-, NEGATE, 1, kLinear, -g)
    default:
      return {0, 0};
  }
    // NOLINTEND(bugprone-branch-clone)
#undef DLOP_CASE_
}

constexpr bool has_every_opcode() {
  for (DlopOpcode opcode = DLOP_OPCODE_ADD; opcode < kNumOpcodes; ++opcode) {
    if (facts_of(opcode).cost == 0) return false;
  }
  return true;
}
static_assert(has_every_opcode(), "each opcode of elementwise.h needs an entry, with its derivative");

}  // namespace dlop::detail

#endif  // DLOP_PLUGIN_ELEMENTWISE_OPCODES_HPP_

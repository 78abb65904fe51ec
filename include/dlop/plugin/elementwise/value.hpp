// What an elementwise function computes with. The compiler runs the function once, on values that record
// each step as a node of a graph.
// IWYU pragma: private, include <dlop/elementwise.hpp>
#ifndef DLOP_PLUGIN_ELEMENTWISE_VALUE_HPP_
#define DLOP_PLUGIN_ELEMENTWISE_VALUE_HPP_

#include <dlop/plugin/elementwise.h>

namespace dlop {
namespace detail {

// These are not constexpr, so reaching one stops the compiler with a message that holds its name.
void the_elementwise_function_has_too_many_steps();
void a_dlop_function_needs_an_input_among_its_arguments_so_write_this_constant_as_a_number();
void an_attribute_of_a_function_with_its_own_vjp_must_not_depend_on_an_input();

inline constexpr int kMaxParameters = 64;
inline constexpr int kMaxOverrides = 1024;

// Opcodes that only a tape has. Each copies its operand; the second is a result of the Override `index`.
inline constexpr DlopOpcode kCopy = -1;
inline constexpr DlopOpcode kOverridden = -2;

struct Tape;

// A call of a function that has its own vjp. Its arguments are neighbouring nodes, as are its results.
struct Override {
  // Records the vjp on the nodes of its arguments, and replaces the first of those with its results.
  void (*vjp)(Tape& tape, int32_t* nodes);
  int32_t first_argument;
  int32_t first_result;
  int32_t inputs;
  int32_t attrs;
  int32_t outputs;
};

struct Tape {
  DlopNode nodes[DLOP_MAX_NODES];
  Override overrides[kMaxOverrides];
  int32_t size;
  int32_t num_overrides;

  constexpr int32_t add(const DlopNode& node) {
    if (size == DLOP_MAX_NODES) the_elementwise_function_has_too_many_steps();
    nodes[size] = node;
    return size++;
  }
};

// A node of a tape, or with no tape, a number.
struct Term {
  Tape* tape = nullptr;
  int32_t node = -1;
  double number = 0;

  constexpr int32_t on(Tape& wanted) const {
    return tape ? node : wanted.add({DLOP_OPCODE_CONSTANT, DLOP_NODE_REAL, {-1, -1, -1}, 0, number});
  }
};

template <class Result, class... Operands>
constexpr Result record(DlopOpcode opcode, Operands... operands) {
  Tape* tape = nullptr;
  ((tape = operands.term_.tape ? operands.term_.tape : tape), ...);
  if (!tape) a_dlop_function_needs_an_input_among_its_arguments_so_write_this_constant_as_a_number();
  DlopNode node{opcode, Result::kType_, {-1, -1, -1}, 0, 0};
  int count = 0;
  ((node.operands[count++] = operands.term_.on(*tape)), ...);
  return Result(Term{tape, tape->add(node)});
}

}  // namespace detail

// The result of a comparison. It differs from element to element, so branch on it with `where`.
struct Condition {
  constexpr explicit Condition(detail::Term recorded) : term_(recorded) {}
  template <class T = void>
  explicit operator bool() const {
    static_assert(sizeof(T*) == 0, "dlop: an elementwise function branches with dlop::where, not if or ?:");
    return false;
  }

  static constexpr DlopNodeType kType_ = DLOP_NODE_BOOL;
  detail::Term term_;
};

// One element, or a number.
struct Value {
  constexpr Value(double number = 0) : term_{nullptr, -1, number} {}
  constexpr explicit Value(detail::Term recorded) : term_(recorded) {}

  static constexpr DlopNodeType kType_ = DLOP_NODE_REAL;
  detail::Term term_;
};

// The type of a parameter that is an attribute, the same for all elements. These follow the inputs.
struct Attribute : Value {
  constexpr explicit Attribute(detail::Term recorded) : Value(recorded) {}
};

// Several results, written `dlop::Values{a, b}`.
template <int Count>
struct Values {
  template <class... Items>
  constexpr Values(Items... given) : items_{Value(given)...} {}
  constexpr Value operator[](int index) const { return items_[index]; }

  Value items_[Count];
};
template <class... Items>
Values(Items...) -> Values<sizeof...(Items)>;

#define DLOP_DEFINE_(Result, name, Operand, OPCODE) \
  constexpr Result name(Operand a, Operand b) { return detail::record<Result>(DLOP_OPCODE_##OPCODE, a, b); }
DLOP_DEFINE_(Condition, operator<, Value, LESS)
DLOP_DEFINE_(Condition, operator<=, Value, LESS_EQUAL)
DLOP_DEFINE_(Condition, operator==, Value, EQUAL)
DLOP_DEFINE_(Condition, operator&&, Condition, AND)
DLOP_DEFINE_(Condition, operator||, Condition, OR)
DLOP_DEFINE_(Value, operator+, Value, ADD)
DLOP_DEFINE_(Value, operator-, Value, SUBTRACT)
DLOP_DEFINE_(Value, operator*, Value, MULTIPLY)
DLOP_DEFINE_(Value, operator/, Value, DIVIDE)
DLOP_DEFINE_(Value, fmod, Value, FMOD)
DLOP_DEFINE_(Value, copysign, Value, COPYSIGN)
DLOP_DEFINE_(Value, atan2, Value, ATAN2)
DLOP_DEFINE_(Value, hypot, Value, HYPOT)
#undef DLOP_DEFINE_

// The functions of one argument that C has too.
// clang-format off
#define DLOP_LIBM_FUNCTIONS_(X)                                                                       \
  X(cbrt, CBRT) X(exp, EXP) X(exp2, EXP2) X(expm1, EXPM1) X(log, LOG) X(log2, LOG2) X(log10, LOG10)   \
  X(log1p, LOG1P) X(sin, SIN) X(cos, COS) X(tan, TAN) X(asin, ASIN) X(acos, ACOS) X(atan, ATAN)       \
  X(sinh, SINH) X(cosh, COSH) X(tanh, TANH) X(asinh, ASINH) X(acosh, ACOSH) X(atanh, ATANH)           \
  X(erf, ERF) X(erfc, ERFC)
// clang-format on

#define DLOP_DEFINE_(name, OPCODE) \
  constexpr Value name(Value a) { return detail::record<Value>(DLOP_OPCODE_##OPCODE, a); }
DLOP_DEFINE_(operator-, NEGATE)
DLOP_DEFINE_(abs, FABS)
DLOP_DEFINE_(rint, RINT)
DLOP_DEFINE_(floor, FLOOR)
DLOP_DEFINE_(ceil, CEIL)
DLOP_DEFINE_(trunc, TRUNC)
DLOP_DEFINE_(sqrt, SQRT)
DLOP_LIBM_FUNCTIONS_(DLOP_DEFINE_)
#undef DLOP_DEFINE_

// The side that is not chosen reaches neither the value nor the gradient, even if it is NaN.
constexpr Value where(Condition condition, Value then, Value otherwise) {
  return detail::record<Value>(DLOP_OPCODE_WHERE, condition, then, otherwise);
}

constexpr Condition operator!(Condition a) { return detail::record<Condition>(DLOP_OPCODE_NOT, a); }
constexpr Condition operator>(Value a, Value b) { return b < a; }
constexpr Condition operator>=(Value a, Value b) { return b <= a; }
constexpr Condition operator!=(Value a, Value b) { return !(a == b); }

constexpr Value operator+(Value a) { return a; }
constexpr Value& operator+=(Value& a, Value b) { return a = a + b; }
constexpr Value& operator-=(Value& a, Value b) { return a = a - b; }
constexpr Value& operator*=(Value& a, Value b) { return a = a * b; }
constexpr Value& operator/=(Value& a, Value b) { return a = a / b; }

// As std::min and std::max: a tie or a NaN gives the first argument.
constexpr Value min(Value a, Value b) { return where(b < a, b, a); }
constexpr Value max(Value a, Value b) { return where(b > a, b, a); }

constexpr Condition isnan(Value a) { return a != a; }  // NOLINT(misc-redundant-expression)
constexpr Condition isinf(Value a) { return abs(a) == __builtin_inf(); }
constexpr Condition isfinite(Value a) { return abs(a) < __builtin_inf(); }

// A constant exponent of 0.5 becomes a root, and a whole one from -8 to 8 becomes multiplications.
constexpr Value pow(Value base, Value exponent) {
  const double n = exponent.term_.number;
  if (!exponent.term_.tape && n == 0.5)
    return where(base == -__builtin_inf(), __builtin_inf(), sqrt(base + 0));
  if (exponent.term_.tape || !(n >= -8 && n <= 8) || n != static_cast<int>(n) || n == 0) {
    return detail::record<Value>(DLOP_OPCODE_POW, base, exponent);
  }
  if (n < 0) return pow(1 / base, -n);
  if (n == 1) return base;
  if (static_cast<int>(n) % 2 == 1) return pow(base, n - 1) * base;
  const Value half = pow(base, n / 2);
  return half * half;
}

}  // namespace dlop

#endif  // DLOP_PLUGIN_ELEMENTWISE_VALUE_HPP_

// What an elementwise function computes with. The compiler runs the function once, on values that record
// each step as a node of a graph.
// IWYU pragma: private, include <dlop/elementwise.hpp>
#ifndef DLOP_PLUGIN_ELEMENTWISE_VALUE_HPP_
#define DLOP_PLUGIN_ELEMENTWISE_VALUE_HPP_

#include <dlop/plugin/body.h>

#include <dlop/plugin/elementwise/opcodes.hpp>

namespace dlop {
namespace detail {

// These are not constexpr, so reaching one stops the compiler with a message that holds its name. The host
// records with the same code, and never reaches them.
inline void the_elementwise_function_has_too_many_steps() {}
inline void a_dlop_function_needs_an_input_among_its_arguments_so_write_this_constant_as_a_number() {
  __builtin_trap();
}
inline void an_attribute_of_a_function_with_its_own_vjp_must_not_depend_on_an_input() {}
inline void an_elementwise_function_cannot_use_the_functions_of_rows() { __builtin_trap(); }

inline constexpr int kMaxParameters = 64;
inline constexpr int kMaxOverrides = 1024;

// Opcodes that only a tape has. Each copies its operand; the second is a result of the Override `index`.
inline constexpr DlopOpcode kCopy = -1;
inline constexpr DlopOpcode kOverridden = -2;

// Takes the nodes that values make, and gives each its number.
struct Recorder {
  int32_t (*record)(Recorder& self, const DlopNode& node);

  constexpr int32_t add(const DlopNode& node) { return record(*this, node); }
};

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

struct Tape : Recorder {
  constexpr Tape() : Recorder{append} {}

  DlopNode nodes[DLOP_MAX_NODES] = {};
  Override overrides[kMaxOverrides] = {};
  int32_t size = 0;
  int32_t num_overrides = 0;

 private:
  static constexpr int32_t append(Recorder& self, const DlopNode& node) {
    Tape& tape = static_cast<Tape&>(self);
    if (tape.size == DLOP_MAX_NODES) the_elementwise_function_has_too_many_steps();
    tape.nodes[tape.size] = node;
    return tape.size++;
  }
};

// A node of a tape, or with no tape, a number.
struct Term {
  Recorder* tape = nullptr;
  int32_t node = -1;
  double number = 0;

  constexpr int32_t on(Recorder& wanted) const {
    return tape ? node : wanted.add({DLOP_OPCODE_CONSTANT, DLOP_NODE_REAL, {-1, -1, -1}, 0, number});
  }
};

template <class Result, class... Operands>
constexpr Result record(DlopOpcode opcode, Operands... operands) {
  Recorder* tape = nullptr;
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
#define DLOP_OPERATOR_(symbol, OPCODE, ...) DLOP_DEFINE_(Value, operator symbol, Value, OPCODE)
DLOP_OPERATORS_(DLOP_OPERATOR_)
#undef DLOP_OPERATOR_

#define DLOP_OF_TWO_(name, OPCODE, ...) DLOP_DEFINE_(Value, name, Value, OPCODE)
#define DLOP_OF_ONE_(name, OPCODE, ...) \
  constexpr Value name(Value a) { return detail::record<Value>(DLOP_OPCODE_##OPCODE, a); }
namespace detail::plain {
DLOP_FUNCTIONS_OF_TWO_(DLOP_OF_TWO_)
}
using detail::plain::atan2, detail::plain::copysign, detail::plain::fmod, detail::plain::hypot;
DLOP_FUNCTIONS_OF_ONE_(DLOP_OF_ONE_)
DLOP_OF_ONE_(operator-, NEGATE, 1)
DLOP_OF_ONE_(abs, FABS, 1)
#undef DLOP_OF_ONE_
#undef DLOP_OF_TWO_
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

namespace detail {

// `a`, unless `b` wins. Equals share the gradient.
constexpr Value unless_beaten(Value a, Value b, Condition b_wins) {
  return where(b_wins, b, where(a == b, record<Value>(DLOP_OPCODE_TIE, a, b), a));
}

}  // namespace detail

// As std::min and std::max: a NaN gives the first argument.
constexpr Value min(Value a, Value b) { return detail::unless_beaten(a, b, b < a); }
constexpr Value max(Value a, Value b) { return detail::unless_beaten(a, b, b > a); }

constexpr Condition isnan(Value a) { return a != a; }  // NOLINT(misc-redundant-expression)
constexpr Condition isinf(Value a) { return abs(a) == __builtin_inf(); }
constexpr Condition isfinite(Value a) { return abs(a) < __builtin_inf(); }

// As NumPy's: NaN if either is.
constexpr Value minimum(Value a, Value b) {
  return detail::unless_beaten(a, b, b.term_.tape ? b < a || isnan(b) : b < a);
}
constexpr Value maximum(Value a, Value b) {
  return detail::unless_beaten(a, b, b.term_.tape ? b > a || isnan(b) : b > a);
}

// A constant exponent of 0.5 becomes a root, and a whole one from -8 to 8 becomes multiplications.
constexpr Value pow(Value base, Value exponent) {
  const double n = exponent.term_.number;
  if (!exponent.term_.tape && n == 0.5)
    return where(base == -__builtin_inf(), __builtin_inf(), sqrt(base + 0));
  if (exponent.term_.tape || !(n >= -8 && n <= 8) || n != static_cast<int>(n) || n == 0) {
    return detail::plain::pow(base, exponent);
  }
  if (n < 0) return pow(1 / base, -n);
  if (n == 1) return base;
  if (static_cast<int>(n) % 2 == 1) return pow(base, n - 1) * base;
  const Value half = pow(base, n / 2);
  return half * half;
}

}  // namespace dlop

#endif  // DLOP_PLUGIN_ELEMENTWISE_VALUE_HPP_

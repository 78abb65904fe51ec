// Reverse-mode differentiation of a tape, done by the compiler.
// IWYU pragma: private, include <dlop/elementwise.hpp>
#ifndef DLOP_PLUGIN_ELEMENTWISE_DERIVATIVE_HPP_
#define DLOP_PLUGIN_ELEMENTWISE_DERIVATIVE_HPP_

#include <dlop/plugin/elementwise/value.hpp>

namespace dlop::detail {

inline constexpr double kLn2 = 0.69314718055994530942;
inline constexpr double kLn10 = 2.30258509299404568402;
inline constexpr double kTwoOverRootPi = 1.12837916709551257390;

// The share of `g`, the gradient of y = f(a), that goes to a.
constexpr Value pull_back(DlopOpcode opcode, Value a, Value y, Value g) {
  // clang-format off
  switch (opcode) {
    case kCopy: return g;
    case DLOP_OPCODE_NEGATE: return -g;
    case DLOP_OPCODE_FABS: return g * where(a > 0, 1, where(a < 0, -1, 0));
    case DLOP_OPCODE_SQRT: return g / (2 * y);
    case DLOP_OPCODE_CBRT: return g / (3 * y * y);
    case DLOP_OPCODE_EXP: return g * y;
    case DLOP_OPCODE_EXP2: return g * y * kLn2;
    case DLOP_OPCODE_EXPM1: return g * exp(a);
    case DLOP_OPCODE_LOG: return g / a;
    case DLOP_OPCODE_LOG2: return g / (a * kLn2);
    case DLOP_OPCODE_LOG10: return g / (a * kLn10);
    case DLOP_OPCODE_LOG1P: return g / (1 + a);
    case DLOP_OPCODE_SIN: return g * cos(a);
    case DLOP_OPCODE_COS: return -g * sin(a);
    case DLOP_OPCODE_TAN: return g * (1 + y * y);
    case DLOP_OPCODE_ASIN: return g / sqrt((1 - a) * (1 + a));
    case DLOP_OPCODE_ACOS: return -g / sqrt((1 - a) * (1 + a));
    case DLOP_OPCODE_ATAN: return g / (1 + a * a);
    case DLOP_OPCODE_SINH: return g * cosh(a);
    case DLOP_OPCODE_COSH: return g * sinh(a);
    case DLOP_OPCODE_TANH: return g * (1 - y * y);
    case DLOP_OPCODE_ASINH: return g / hypot(a, 1);
    case DLOP_OPCODE_ACOSH: return g / (sqrt(a - 1) * sqrt(a + 1));
    case DLOP_OPCODE_ATANH: return g / ((1 - a) * (1 + a));
    case DLOP_OPCODE_ERF: return g * kTwoOverRootPi * exp(-(a * a));
    default: return g * -kTwoOverRootPi * exp(-(a * a));  // erfc
  }
  // clang-format on
}

// The same for y = f(a, b), to a if `first` and otherwise to b.
constexpr Value pull_back(DlopOpcode opcode, bool first, Value a, Value b, Value y, Value g) {
  // clang-format off
  switch (opcode) {
    case DLOP_OPCODE_ADD: return g;
    case DLOP_OPCODE_SUBTRACT: return first ? g : -g;
    case DLOP_OPCODE_MULTIPLY: return g * (first ? b : a);
    case DLOP_OPCODE_DIVIDE: return first ? g / b : -(g / b) * y;
    case DLOP_OPCODE_FMOD: return first ? g : -g * rint((a - y) / b);
    case DLOP_OPCODE_COPYSIGN: return pull_back(DLOP_OPCODE_FABS, a, y, g * copysign(1, b));
    case DLOP_OPCODE_POW:
      return g * (first ? where(b == 0, 0, b * pow(a, b - 1)) : where(a == 0 && b >= 0, 0, y * log(a)));
    case DLOP_OPCODE_ATAN2: {
      const Value radius = hypot(a, b);
      return g * where(radius == 0, 0, (first ? b : -a) / radius / radius);
    }
    default: return g * where(y == 0, 0, (first ? a : b) / y);  // hypot
  }
  // clang-format on
}

// Whether it is a constant whose reciprocal is far from overflow and underflow, in f32 too.
constexpr bool has_ordinary_reciprocal(const DlopNode& node) {
  const double size = node.constant < 0 ? -node.constant : node.constant;
  return node.opcode == DLOP_OPCODE_CONSTANT && size > 0x1p-100 && size < 0x1p100;
}

// The gradients of the first `Size` nodes of a tape.
//
// A gradient travels with the condition under which its node affects the result. Elsewhere it may hold
// anything, and it is replaced by zero, not multiplied by it, before it is added to another. So a NaN or an
// infinity from a branch that is not taken goes no further.
template <int32_t Size>
class Gradients {
 public:
  constexpr explicit Gradients(Tape& tape) : tape_(tape) {
    for (int32_t i = 0; i < Size; ++i) {
      const DlopNode& node = tape.nodes[i];
      const bool steps = node.opcode >= DLOP_OPCODE_RINT && node.opcode <= DLOP_OPCODE_TRUNC;
      if (node.type == DLOP_NODE_BOOL || steps) continue;
      varies_[i] = node.opcode == DLOP_OPCODE_INPUT || node.opcode == kOverridden;
      for (const int32_t operand : node.operands)
        varies_[i] = varies_[i] || (operand >= 0 && varies_[operand]);
    }
  }

  constexpr void seed(int32_t node, Value gradient) { add(node, gradient, kAlways); }

  constexpr void propagate() {
    for (int32_t i = Size - 1; i >= 0; --i) {
      const DlopNode node = tape_.nodes[i];
      if (node.opcode == kOverridden) {
        if (i == tape_.overrides[node.index].first_result) pass_on(tape_.overrides[node.index]);
      } else if (sums_[i].reached) {
        pass_on(node, value(i), value(sums_[i].node), sums_[i].when);
      }
    }
  }

  constexpr Value of(int32_t node) const { return sums_[node].reached ? settled(sums_[node]) : Value(0); }

 private:
  static constexpr int32_t kAlways = -1;

  struct Sum {
    bool reached;
    bool zero_elsewhere;
    int32_t node;
    int32_t when;  // a bool node, or kAlways
  };

  constexpr Value value(int32_t node) const { return Value(Term{&tape_, node}); }
  constexpr Condition condition(int32_t node) const { return Condition(Term{&tape_, node}); }
  constexpr int32_t both(int32_t when, Condition also) const {
    return (when == kAlways ? also : condition(when) && also).term_.node;
  }
  constexpr int32_t either(int32_t a, int32_t b) const {
    return a == kAlways || b == kAlways ? kAlways : (condition(a) || condition(b)).term_.node;
  }

  constexpr Value settled(const Sum& sum) const {
    if (sum.when == kAlways || sum.zero_elsewhere) return value(sum.node);
    return where(condition(sum.when), value(sum.node), 0);
  }

  constexpr void add(int32_t node, Value gradient, int32_t when) {
    if (!varies_[node]) return;
    const Sum more{true, false, gradient.term_.on(tape_), when};
    Sum& sum = sums_[node];
    if (!sum.reached) {
      sum = more;
    } else if (sum.when == when) {
      sum = {true, false, (value(sum.node) + gradient).term_.node, when};
    } else {
      sum = {true, true, (settled(sum) + settled(more)).term_.node, either(sum.when, when)};
    }
  }

  constexpr void pass_on(Override call) {
    int32_t nodes[2 * kMaxParameters] = {};
    Sum any{};
    for (int i = 0; i < call.inputs; ++i) nodes[i] = call.first_argument + i;
    for (int i = 0; i < call.outputs; ++i) {
      const Sum& sum = sums_[call.first_result + i];
      if (sum.reached) any = {true, false, 0, any.reached ? either(any.when, sum.when) : sum.when};
      nodes[call.inputs + i] = of(call.first_result + i).term_.on(tape_);
    }
    if (!any.reached) return;
    for (int i = 0; i < call.attrs; ++i) {
      const int32_t attr = nodes[call.inputs + call.outputs + i] = call.first_argument + call.inputs + i;
      if (varies_[attr]) an_attribute_of_a_function_with_its_own_vjp_must_not_depend_on_an_input();
    }
    call.vjp(tape_, nodes);
    for (int i = 0; i < call.inputs; ++i) add(call.first_argument + i, value(nodes[i]), any.when);
  }

  constexpr void pass_on(DlopNode node, Value y, Value g, int32_t when) {
    const int32_t a = node.operands[0];
    const int32_t b = node.operands[1];
    if (node.opcode == DLOP_OPCODE_WHERE) {
      add(b, g, both(when, condition(a)));
      add(node.operands[2], g, both(when, !condition(a)));
    } else if (node.opcode == DLOP_OPCODE_DIVIDE && has_ordinary_reciprocal(tape_.nodes[b])) {
      add(a, g * (1 / tape_.nodes[b].constant), when);  // a division would be the loop's slowest step
    } else if (b >= 0) {
      if (varies_[a]) add(a, pull_back(node.opcode, true, value(a), value(b), y, g), when);
      if (varies_[b] && node.opcode != DLOP_OPCODE_COPYSIGN) {
        add(b, pull_back(node.opcode, false, value(a), value(b), y, g), when);
      }
    } else if (a >= 0) {
      add(a, pull_back(node.opcode, value(a), y, g), when);
    }
  }

  Tape& tape_;
  bool varies_[Size] = {};
  Sum sums_[Size] = {};
};

}  // namespace dlop::detail

#endif  // DLOP_PLUGIN_ELEMENTWISE_DERIVATIVE_HPP_

// Reverse-mode differentiation. The compiler runs it on an elementwise function, and the host on a body.
// IWYU pragma: private, include <dlop/elementwise.hpp>
#ifndef DLOP_PLUGIN_ELEMENTWISE_DERIVATIVE_HPP_
#define DLOP_PLUGIN_ELEMENTWISE_DERIVATIVE_HPP_

#include <dlop/plugin/elementwise/value.hpp>

namespace dlop::detail {

inline constexpr double kLn2 = 0.69314718055994530942;
inline constexpr double kLn10 = 2.30258509299404568402;
inline constexpr double kTwoOverRootPi = 1.12837916709551257390;

constexpr Value sign_of(Value a) { return where(a > 0, 1, where(a < 0, -1, 0)); }
constexpr Value over_square(Value a, Value radius) { return where(radius == 0, 0, a / radius / radius); }

// The share of `g`, the gradient of y = f(a, b), that goes to a if `first`, and otherwise to b.
constexpr Value pull_back(DlopOpcode opcode, bool first, Value a, Value b, Value y, Value g) {
#define DLOP_OF_ONE_(name, OPCODE, cost, traits, to_a) \
  if (opcode == DLOP_OPCODE_##OPCODE) return to_a;
#define DLOP_OF_TWO_(name, OPCODE, cost, traits, to_a, to_b) \
  if (opcode == DLOP_OPCODE_##OPCODE && first) return to_a;  \
  if (opcode == DLOP_OPCODE_##OPCODE) return to_b;
  DLOP_OPERATORS_(DLOP_OF_TWO_)
  DLOP_OF_ONE_(-, NEGATE, 1, kLinear, -g)
  DLOP_FUNCTIONS_OF_ONE_(DLOP_OF_ONE_)
  DLOP_FUNCTIONS_OF_TWO_(DLOP_OF_TWO_)
#undef DLOP_OF_ONE_
#undef DLOP_OF_TWO_
  an_elementwise_function_cannot_use_the_functions_of_rows();
  return g;
}

// Whether it is a constant whose reciprocal is far from overflow and underflow, in f32 too.
constexpr bool has_ordinary_reciprocal(const DlopNode& node) {
  const double size = node.constant < 0 ? -node.constant : node.constant;
  return node.opcode == DLOP_OPCODE_CONSTANT && size > 0x1p-100 && size < 0x1p100;
}

inline constexpr int32_t kAlways = -1;

// Why a gradient may be 0 where a slope before it is not finite. Their product is then 0, and not NaN.
enum class Zero : uint8_t {
  kNoReason,
  kSaturated,  // it passed through a function that is flat at infinity, as 1 / (1 + exp(-x)) is
  kUnused      // it comes from one of several outputs
};

// A gradient travels with the condition under which its node affects the result. Elsewhere it may hold
// anything, and it is replaced by zero, not multiplied by it, before it is added to another. So a NaN or an
// infinity from a branch that is not taken goes no further.
struct Gradient {
  int32_t node = -1;       // none yet
  int32_t when = kAlways;  // a bool node
  Zero zero = Zero::kNoReason;
  bool zero_elsewhere = false;
};

// `Self` holds the nodes and their gradients. It has `node(i)`, `varies(i)` and `sum(i)`; `pass_on_own(i)`,
// which says whether it has dealt with that node; and `fitted(gradient, i)`, which gives it the shape of i.
template <class Self>
class Backpropagation {
 public:
  constexpr void seed(int32_t node, Value gradient, bool among_several) {
    add(node, {gradient.term_.on(tape_), kAlways, among_several ? Zero::kUnused : Zero::kNoReason});
  }

  // Through the first `size` nodes.
  constexpr void propagate(int32_t size) {
    for (int32_t i = size - 1; i >= 0; --i) {
      if (!self().pass_on_own(i) && self().sum(i).node >= 0) pass_on(i);
    }
  }

  constexpr Value of(int32_t node) {
    return self().sum(node).node >= 0 ? settled(self().sum(node)) : Value(0);
  }

 private:
  friend Self;
  constexpr explicit Backpropagation(Recorder& tape) : tape_(tape) {}

  // Whether a gradient passes from this node to its operands.
  static constexpr bool has_slope(const DlopNode& node) {
    return node.type != DLOP_NODE_BOOL && (facts_of(node.opcode).traits & kSteps) == 0;
  }

  constexpr Value value(int32_t node) const { return Value(Term{&tape_, node}); }
  constexpr Condition condition(int32_t node) const { return Condition(Term{&tape_, node}); }
  constexpr int32_t either(int32_t a, int32_t b) const {
    return a == kAlways || b == kAlways ? kAlways : (condition(a) || condition(b)).term_.node;
  }
  constexpr Gradient only_if(Gradient gradient, Condition also) const {
    const Condition both = gradient.when == kAlways ? also : condition(gradient.when) && also;
    return {gradient.node, both.term_.node, gradient.zero};
  }
  // Another value, under the same condition.
  constexpr Gradient with(Gradient gradient, Value other) const {
    return {other.term_.on(tape_), gradient.when, gradient.zero};
  }

  constexpr Value settled(const Gradient& gradient) const {
    if (gradient.when == kAlways || gradient.zero_elsewhere) return value(gradient.node);
    return where(condition(gradient.when), value(gradient.node), 0);
  }

  // `share` is linear in `g`. It keeps its value wherever that is a number, and so its own derivatives.
  static constexpr Value zero_with(Value g, Value share) { return where(g == 0 && isnan(share), 0, share); }

  constexpr void add(int32_t node, Gradient given) {
    if (!self().varies(node)) return;
    const Gradient more = self().fitted(given, node);
    Gradient& sum = self().sum(node);
    const Zero zero = sum.zero > more.zero ? sum.zero : more.zero;
    if (sum.node < 0) {
      sum = more;
    } else if (sum.when == more.when) {
      sum = {(value(sum.node) + value(more.node)).term_.node, more.when, zero};
    } else {
      sum = {(settled(sum) + settled(more)).term_.node, either(sum.when, more.when), zero, true};
    }
  }

  constexpr Self& self() { return static_cast<Self&>(*this); }

  constexpr void pass_on(int32_t at) {
    const DlopNode node = self().node(at);
    const Gradient gradient = self().sum(at);
    const Value g = value(gradient.node);
    const auto [a, b, c] = node.operands;
    if (node.opcode == DLOP_OPCODE_WHERE) {
      if (self().varies(b)) add(b, only_if(gradient, condition(a)));
      if (self().varies(c)) add(c, only_if(gradient, !condition(a)));
    } else if (node.opcode == DLOP_OPCODE_TIE) {
      const Gradient half = with(gradient, 0.5 * g);
      add(a, half);
      add(b, half);
    } else if (node.opcode == DLOP_OPCODE_DIVIDE && has_ordinary_reciprocal(self().node(b))) {
      add(a, with(gradient, g * (1 / self().node(b).constant)));  // a division would be the slowest step
    } else if (a >= 0) {
      pass_to(node, at, true);
      if (b >= 0 && (facts_of(node.opcode).traits & kSignOnly) == 0) pass_to(node, at, false);
    }
  }

  constexpr void pass_to(const DlopNode& node, int32_t at, bool first) {
    const int32_t a = node.operands[0], b = node.operands[1] < 0 ? a : node.operands[1];
    if (!self().varies(first ? a : b)) return;
    Gradient gradient = self().sum(at);
    const Value g = value(gradient.node);
    Value share = pull_back(node.opcode, first, value(a), value(b), value(at), g);

    const int traits = facts_of(node.opcode).traits;
    const DlopOpcode factor = node.opcode == DLOP_OPCODE_MULTIPLY ? self().node(first ? b : a).opcode : -1;
    if ((traits & kLinear) == 0 && factor != DLOP_OPCODE_CONSTANT && factor != DLOP_OPCODE_ATTR) {
      const bool may_overflow = (traits & kGrows) != 0 && factor != DLOP_OPCODE_INPUT;
      if (gradient.zero == Zero::kUnused || (gradient.zero == Zero::kSaturated && may_overflow))
        share = zero_with(g, share);
    }
    const bool flattens = (traits & kFlattens) != 0 || (node.opcode == DLOP_OPCODE_DIVIDE && !first);
    if (flattens && gradient.zero == Zero::kNoReason) gradient.zero = Zero::kSaturated;
    add(first ? a : b, with(gradient, share));
  }

  Recorder& tape_;
};

// The gradients of the first `Size` nodes of a tape.
template <int32_t Size>
class Gradients : public Backpropagation<Gradients<Size>> {
 public:
  constexpr explicit Gradients(Tape& tape) : Backpropagation<Gradients>(tape), tape_(tape) {
    for (int32_t i = 0; i < Size; ++i) {
      const DlopNode& each = tape.nodes[i];
      if (!this->has_slope(each)) continue;
      varies_[i] = each.opcode == DLOP_OPCODE_INPUT || each.opcode == kOverridden;
      for (const int32_t operand : each.operands)
        varies_[i] = varies_[i] || (operand >= 0 && varies_[operand]);
    }
  }

 private:
  friend Backpropagation<Gradients>;

  constexpr const DlopNode& node(int32_t at) const { return tape_.nodes[at]; }
  constexpr bool varies(int32_t at) const { return varies_[at]; }
  constexpr Gradient& sum(int32_t at) { return sums_[at]; }
  static constexpr Gradient fitted(Gradient gradient, int32_t /*at*/) { return gradient; }

  constexpr bool pass_on_own(int32_t at) {
    const DlopNode own = tape_.nodes[at];
    if (own.opcode == kCopy && sums_[at].node >= 0) this->add(own.operands[0], sums_[at]);
    if (own.opcode == kOverridden && at == tape_.overrides[own.index].first_result)
      run(tape_.overrides[own.index]);
    return own.opcode < 0;
  }

  constexpr void run(Override call) {
    int32_t nodes[2 * kMaxParameters] = {};
    Gradient any;
    for (int i = 0; i < call.inputs; ++i) nodes[i] = call.first_argument + i;
    for (int i = 0; i < call.outputs; ++i) {
      const Gradient& each = sums_[call.first_result + i];
      if (each.node >= 0) any = {0, any.node >= 0 ? this->either(any.when, each.when) : each.when, each.zero};
      nodes[call.inputs + i] = this->of(call.first_result + i).term_.on(tape_);
    }
    if (any.node < 0) return;
    for (int i = 0; i < call.attrs; ++i) {
      const int32_t attr = nodes[call.inputs + call.outputs + i] = call.first_argument + call.inputs + i;
      if (varies_[attr]) an_attribute_of_a_function_with_its_own_vjp_must_not_depend_on_an_input();
    }
    call.vjp(tape_, nodes);
    for (int i = 0; i < call.inputs; ++i)
      this->add(call.first_argument + i, this->with(any, this->value(nodes[i])));
  }

  Tape& tape_;
  bool varies_[Size] = {};
  Gradient sums_[Size] = {};
};

}  // namespace dlop::detail

#endif  // DLOP_PLUGIN_ELEMENTWISE_DERIVATIVE_HPP_

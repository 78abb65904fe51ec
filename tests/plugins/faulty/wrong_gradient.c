#include "faulty.h"

/* Defines a kernel of one element: `x` is the first input's, and `g` the last one's. */
#define KERNEL(name, T, formula)                                        \
  static DlopStatus name(const DlopCall* call) {                        \
    for (int64_t i = 0; i < count(call->outputs[0]); ++i) {             \
      const T x = ((T*)call->inputs[0]->dl.data)[i];                    \
      const T g = ((T*)call->inputs[call->num_inputs - 1]->dl.data)[i]; \
      ((T*)call->outputs[0]->dl.data)[i] = (formula);                   \
    }                                                                   \
    return DLOP_OK;                                                     \
  }

KERNEL(square, float, (x * x))
KERNEL(half_of_it, float, (x * g))
KERNEL(two_percent_more, float, 2.04f * x * g)
KERNEL(leaky, float, x > 0 ? x : 0.1f * x)
KERNEL(not_leaky, float, x > 0 ? g : 0)
KERNEL(third, double, x / 3)
KERNEL(roughly, double, 0.333 * g)
KERNEL(but_for_the_last, float, i + 1 < count(call->outputs[0]) || i < 32 ? 2 * x * g : 0)
KERNEL(right, float, 2 * x * g)
KERNEL(bent, float, (x * x * x * x))
KERNEL(one_percent_less, float, 3.96f * x * x * x * g)
KERNEL(square_f16, _Float16, (x * x))
KERNEL(half_of_it_f16, _Float16, (x * g))

static int is_f16(const DlopCall* call) { return call->inputs[0]->dl.dtype.bits == 16; }
static DlopStatus square_either(const DlopCall* call) {
  return is_f16(call) ? square_f16(call) : square(call);
}
static DlopStatus right_in_f32(const DlopCall* call) {
  return is_f16(call) ? half_of_it_f16(call) : right(call);
}

#define PAIR(name, T, forward, backward)                                            \
  {name "(x: " T "[N]) -> (y: " T "[N])", forward, name "_backward"}, {             \
    name "_backward(x: " T "[N], grad_y: " T "[N]) -> (grad_x: " T "[N])", backward \
  }

PLUGIN(PAIR("curve", "f32", bent, one_percent_less), PAIR("factor", "f32", square, two_percent_more),
       PAIR("branch", "f32", leaky, not_leaky), PAIR("constant", "f64", third, roughly),
       PAIR("tail", "f32", square, but_for_the_last), PAIR("narrow", "f16", square_f16, half_of_it_f16),
       {"one_dtype(x: T[N]) -> (y: T[N]) where T: f32 | f16", square_either, "one_dtype_backward",
        .extension = {DLOP_CHECK_WAIVER, 1, "dtype-mismatch"}},
       {"one_dtype_backward(x: T[N], grad_y: T[N]) -> (grad_x: T[N])", right_in_f32},
       {"square(x: f32[N]) -> (y: f32[N])", square, "slope"},
       {"slope(x: f32[N], grad_y: f32[N]) -> (grad_x: f32[N])", right, "bend"},
       {"bend(x: f32[N], grad_grad_x: f32[N]) -> (grad_grad_y: f32[N])", half_of_it})

#include <dlop/plugin/tangent.h>

#include "faulty.h"

/* Defines a kernel of one element. `in(k)` is that of input k, or 0 if that is absent. */
#define in(k) (call->inputs[k] ? input(call, k)[i] : 0)
#define KERNEL(name, formula)                                                          \
  static DlopStatus name(const DlopCall* call) {                                       \
    float* const result = call->num_outputs > 0 ? output(call, 0) : input(call, 0);    \
    for (int64_t i = 0; i < count(call->inputs[0]); ++i) result[i] = (float)(formula); \
    return DLOP_OK;                                                                    \
  }

KERNEL(square, in(0) * in(0))
KERNEL(two_percent_more, 2.04 * in(0) * in(1))
KERNEL(twice_the_product, 2 * in(0) * in(1))
KERNEL(slope_alone, in(1) != 0 ? 2 * in(0) : 0)
KERNEL(one_of_two, call->inputs[2] ? in(2) * in(1) : in(3) * in(0))
KERNEL(product, in(0) * in(1))

static DlopStatus zero(const DlopCall* call) {
  for (int64_t i = 0; i < count(call->outputs[0]); ++i) output(call, 0)[i] = 0;
  return DLOP_OK;
}

#define PAIR(name, signature, forward, tangent_signature, tangent)                                 \
  {name signature, forward, .extension = {DLOP_TANGENT, DLOP_TANGENT_VERSION, name "_tangent"}}, { \
    name "_tangent" tangent_signature, tangent                                                     \
  }
#define UNARY(name, tangent)                                                                                \
  PAIR(name, "(x: f32[N]) -> (y: f32[N])", square, "(x: f32[N], tangent_x: f32[N]) -> (tangent_y: f32[N])", \
       tangent)

PLUGIN(UNARY("factor", two_percent_more), UNARY("unscaled", slope_alone), UNARY("sound", twice_the_product),
       PAIR("either", "(a: f32[N], b: f32[N]) -> (y: f32[N])", product,
            "(a: f32[N], b: f32[N], tangent_a: f32[N]?, tangent_b: f32[N]?) -> (tangent_y: f32[N])",
            one_of_two),
       PAIR("written", "(x: mut f32[N]) -> ()", square,
            "(new_x: f32[N], tangent_x: f32[N]) -> (tangent_new_x: f32[N])", twice_the_product),
       PAIR("longer", "(x: f32[N]) -> (y: f32[N])", copy, "(tangent_x: f32[N]) -> (tangent_y: f32[N + 2])",
            zero))

// oneDNN allocates as it runs a primitive. All that is dlop's around it must not, once a call is warm.
#include <gtest/gtest.h>

#include "array.h"
#include "script.h"

namespace {

// Runs an op with three inputs and one output forwards and backwards, cold and then warm.
void expect_warm_runs_allocate_nothing(const char* plugin, const Sizes& x_shape, const Sizes& w_shape,
                                       const Sizes& y_shape, float expected) {
  host::Context context;
  context.set(DLOP_SETTING_THREADS, 1);  // only this thread's allocations are counted
  host::BoundCall call(context, *host::load(plugin, DLOP_LOAD_REPLACE).ops[0]);
  const Array x(x_shape), grad_x(x_shape);
  const Array w(w_shape), grad_w(w_shape);
  const Array bias({y_shape[1]}), grad_bias({y_shape[1]});
  const Array y(y_shape), grad_y(y_shape);
  const Arguments forward({&x, &w, &bias}, {&y});
  const Arguments gradients({&grad_y}, {&grad_x, &grad_w, &grad_bias});
  const auto step = [&] {
    call.run(forward);
    call.run(forward);
    call.run_backward(forward, gradients);
  };
  EXPECT_GT(allocations_outside_onednn(step), 0);
  EXPECT_EQ(allocations_outside_onednn(step), 0);
  EXPECT_EQ(y.values, Floats(y.values.size(), expected));
}

TEST(WarmHelpers, GemmAllocatesNothing) {
  for (const int64_t rows : {1, 8, 64})
    expect_warm_runs_allocate_nothing(GEMM_RELU_PLUGIN, {rows, 40}, {40, 48}, {rows, 48}, 40 - 1);
}

TEST(WarmHelpers, ConvAllocatesNothing) {
  expect_warm_runs_allocate_nothing(CONV_RELU_PLUGIN, {2, 16, 6, 6}, {16, 16, 3, 3}, {2, 16, 4, 4},
                                    16 * 9 - 1);
}

}  // namespace

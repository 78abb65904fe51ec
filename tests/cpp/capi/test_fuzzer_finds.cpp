// Inputs from the targets in tests/fuzz, each with its right result.
#include <gtest/gtest.h>

#include "array.h"
#include "script.h"

namespace {

TEST(FuzzerFinds, MinusOneInputsWithAndWithoutAPlan) {
  host::BoundCall call(host::Context(), load_op("f(x: f32[N]) -> ()"));
  const Array x({1});
  Arguments negative({&x});
  negative.num_inputs = -1;
  for (int round = 0; round < 2; ++round) {
    for (int repeat = 0; repeat < 2; ++repeat) {
      EXPECT_EQ(error_of([&] { call.run(negative); }), "f: its list of -1 inputs is null or negative");
    }
    call.run({&x}, {});
  }
}

TEST(FuzzerFinds, ACallbackGivesANullShape) {
  const auto give = [](void* shape, DlopInference* self) {
    return self->set_output(self, 0, static_cast<const DlopShape*>(shape));
  };
  DlopShape no_dims{nullptr, 1};
  for (DlopShape* shape : {&no_dims, static_cast<DlopShape*>(nullptr)}) {
    const DlopOp& op =
        load_ops({{.signature = "f() -> (y: f32[?])", .extra = {.infer = give, .infer_context = shape}}});
    EXPECT_EQ(error_of([&] { host::BoundCall(host::Context(), op).infer({}); }),
              "f: its inference callback gave 'y' a null shape");
  }
}

}  // namespace

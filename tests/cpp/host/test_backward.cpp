#include <gtest/gtest.h>

#include "array.h"
#include "script.h"

namespace {

// The backward of p = a * b and s = scale * (a + b). It notes which gradients it was asked for.
struct ProductAndSum : testing::Test {
  std::string asked;
  host::BoundCall call{
      host::Context(),
      load_ops({{.signature = "f(a: f32[...], b: f32[...], unused: int = 0, scale: float = 1) -> (p: "
                              "f32[...], s: f32[...])",
                 .extra = {.backward = "g"}},
                {"g(grad_s: f32[...], b: f32[...], grad_p: f32[...], a: f32[...], scale: float)"
                 " -> (grad_b: f32[...]?, grad_a: f32[...])",
                 [this](const DlopCall& made) {
                   asked = made.outputs[0] != nullptr ? "both" : "a";
                   for (int64_t i = 0; i < count_of(made.inputs[0]->dl); ++i) {
                     const auto in = [&](int input) { return element(made.inputs[input], i); };
                     const float shared = static_cast<float>(made.attrs[0].as.f) * in(0);
                     if (made.outputs[0] != nullptr) element(made.outputs[0], i) = shared + in(2) * in(3);
                     element(made.outputs[1], i) = shared + in(2) * in(1);
                   }
                   return DLOP_OK;
                 }}}),
      {host::attr("scale", 10)}};
  Array a{{2, 2}, {1, 2, 3, 4}};
  Array b{{2}, {5, 6}};
  Array ones{{2, 2}, {1, 1, 1, 1}};
  Arguments forward{{&a, &b}};
};

TEST_F(ProductAndSum, IsWiredByNameAndSummedWhereBroadcast) {
  const Arguments gradients({&ones, &ones});
  call.run_backward(forward, gradients);
  EXPECT_EQ(elements(call.result().outputs[0]), (Floats{15, 16, 15, 16}));
  EXPECT_EQ(elements(call.result().outputs[1]), (Floats{24, 26}));
  EXPECT_EQ(gradients.buffers_allocated(), 2);
}

TEST_F(ProductAndSum, AMissingGradientIsZeros) {
  const Array grad_a({2, 2});
  const Array grad_b({2});
  call.run_backward(forward, Arguments({&ones, nullptr}, {&grad_a, &grad_b}));
  EXPECT_EQ(grad_a.values, (Floats{5, 6, 5, 6}));
  EXPECT_EQ(grad_b.values, (Floats{4, 6}));
}

TEST_F(ProductAndSum, UnwantedGradientsAreNotDelivered) {
  for (const int unwanted : {0, 1}) {
    Arguments gradients({&ones});
    gradients.unwanted = 1 << unwanted;
    call.run_backward(forward, gradients);
    EXPECT_EQ(asked, unwanted == 1 ? "a" : "both");
    EXPECT_EQ(call.result().outputs[unwanted], nullptr);
    EXPECT_NE(call.result().outputs[1 - unwanted], nullptr);
    EXPECT_EQ(gradients.buffers_allocated(), 1);
  }
}

TEST_F(ProductAndSum, AGradientOfAnotherShapeIsRefused) {
  EXPECT_EQ(error_of([&] { call.run_backward(forward, Arguments({&b})); }),
            "f: the gradient of 'p' must be f32[2, 2]; got f32[2]");
  EXPECT_EQ(error_of([&] { call.run_backward(forward, Arguments({&ones}, {nullptr, &a})); }),
            "f: the gradient of 'b' must be a writable f32[2]; got f32[2, 2]");
}

TEST(Backward, WiringIsCheckedAtLoad) {
  const auto refusal = [](const char* backward) {
    return load_error_of(entry_of(
        {{.signature = "f(x: f32[N], k: int) -> (y: f32[N])", .extra = {.backward = "g"}}, {backward}}));
  };
  EXPECT_EQ(refusal("g(grad_y: f32[N], y: f32[N], k: int) -> (grad_x: f32[N])"), "no error");
  EXPECT_EQ(refusal("h() -> ()"), "f: its backward \"g\" is not in the library");
  EXPECT_EQ(refusal("g(dy: f32[N]) -> ()"),
            "f: its backward 'g' takes 'dy', which is not an input, an output or grad_<output>");
  EXPECT_EQ(refusal("g(grad_y: f32[N]) -> (dx: f32[N])"),
            "f: its backward 'g' returns 'dx', which is not grad_<input>");
  EXPECT_EQ(refusal("g(k: float) -> ()"),
            "f: its backward 'g' takes 'k: float', which is not one of its attributes");
}

// The gradient of each x is its own gradient, times its new value, plus its old one.
TEST(Backward, NewValuesAndTheirGradientsFollowTheOutputs) {
  const auto kernel = [](const DlopCall& made) {
    const int length = made.num_outputs;
    for (int k = 0; k < length; ++k) {
      const auto in = [&](int list) { return element(made.inputs[list * length + k], 0); };
      element(made.outputs[k], 0) = in(0) * in(1) + in(2);
    }
    return DLOP_OK;
  };
  host::BoundCall call(
      host::Context(),
      load_ops({{.signature = "f(n: mut f32[], k: f32[], xs: mut f32[]+) -> (y: f32[])",
                 .extra = {.backward = "g"}},
                {"g(grad_new_xs: f32[]+, new_xs: f32[]+, xs: f32[]+) -> (grad_xs: f32[]+)", kernel}}));
  const Array one({}, {1}), two({}, {2}), ten({}, {10}), hundred({}, {100}), row({2});
  const Arguments forward({&one, &one, &one, &two}, {nullptr, nullptr, &ten, &hundred});
  const Arguments gradients({nullptr, nullptr, nullptr, &two});
  call.run_backward(forward, gradients);
  const DlopResult& result = call.result();
  ASSERT_EQ(result.num_outputs, 4);
  EXPECT_EQ(result.outputs[0], nullptr);
  EXPECT_EQ((Floats{element(result.outputs[2], 0), element(result.outputs[3], 0)}), (Floats{1, 202}));
  EXPECT_EQ(error_of([&] { call.run_backward(forward, Arguments({nullptr, nullptr, nullptr, &row})); }),
            "f: the gradient of 'new_xs[1]' must be f32[]; got f32[2]");
}

TEST(Backward, AnOpWithoutOneSaysSo) {
  host::BoundCall call(host::Context(), load_op("f(x: f32[N]) -> (y: f32[N])"));
  const Array x({1});
  EXPECT_EQ(error_of([&] { call.run_backward(Arguments({&x}), Arguments({&x})); }), "f: it has no backward");
}

TEST(Backward, AViewsGradientOutlivesTheCall) {
  host::BoundCall call(host::Context(),
                       load_ops({{"f(x: f32[1]) -> (y: f32[] views x)", nullptr, {.backward = "g"}},
                                 {"g(grad_y: f32[]) -> (grad_x: f32[1] views grad_y)", nullptr}}));
  const Array x({1});
  const Arguments gradients({});
  call.run_backward(Arguments({&x}), gradients);
  EXPECT_EQ(gradients.buffers_allocated(), 1);
  EXPECT_EQ(elements(call.result().outputs[0]), Floats{0});
}

}  // namespace

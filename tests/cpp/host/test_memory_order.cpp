#include <gtest/gtest.h>

#include "array.h"
#include "script.h"

namespace {

Sizes strides_of(const DlopTensor* tensor) {
  return {tensor->dl.strides, tensor->dl.strides + tensor->dl.ndim};
}

// `x` is [2, 3, 2] and channels-last, and holds 0 to 11 in the order of its indices.
struct MemoryOrder : testing::Test {
  // The kernel doubles its first input, into its output or else in place.
  ScriptedOp doubling(const std::string& signature, const DlopOpDef& extra = {}) {
    const auto kernel = [this](const DlopCall& call) {
      const DlopTensor* result = call.num_outputs > 0 ? call.outputs[0] : call.inputs[0];
      read = call.inputs[0]->dl.data;
      written = result->dl.data;
      seen = strides_of(call.inputs[0]);
      for (int64_t i = 0; i < count_of(result->dl); ++i) element(result, i) = 2 * element(call.inputs[0], i);
      return DLOP_OK;
    };
    return {signature, kernel, extra};
  }
  static host::BoundCall bound(const std::vector<ScriptedOp>& ops) {
    return {host::Context(), load_ops(ops)};
  }

  const Sizes row_major{6, 2, 1};
  const Sizes channels_last{6, 1, 3};
  const Floats doubled{0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22};
  Floats memory{0, 2, 4, 1, 3, 5, 6, 8, 10, 7, 9, 11};
  Borrowed x{memory.data(), {2, 3, 2}, channels_last};
  const void* read = nullptr;
  const void* written = nullptr;
  Sizes seen;
};

constexpr const char* kSignatures[] = {"f(x: f32[...]) -> (y: f32[...])",
                                       "f(x: f32[*S]) -> (y: f32[*S] like x)",
                                       "f(x: f32[N, C, L]) -> (y: f32[N, C, L] order(0, 2, 1))",
                                       "f(x: f32[..., C, L] order(1, 0)) -> (y: f32[..., C, L] order(1, 0))"};

TEST_F(MemoryOrder, NewOutputsAreRowMajorUnlessTheHostAllowsAnyOrder) {
  for (const char* signature : kSignatures) {
    for (const uint32_t flags : {0U, uint32_t{DLOP_OP_STRIDED}}) {
      SCOPED_TRACE(signature);
      host::BoundCall call = bound({doubling(signature, {.flags = flags})});
      const Arguments arguments({&x});
      const auto expect_strides = [&](const Sizes& strides) {
        call.run(arguments);
        EXPECT_EQ(strides_of(call.result().outputs[0]), strides);
        EXPECT_EQ(elements(call.result().outputs[0]), doubled);
      };
      expect_strides(row_major);
      call.allow_any_order();
      expect_strides(channels_last);
      call.allow_any_order(false);
      expect_strides(row_major);
    }
  }
}

TEST_F(MemoryOrder, TheKernelGetsTheCallersMemoryWhereTheOrdersAgree) {
  for (const auto& [signature, strides] :
       {std::pair(kSignatures[0], Sizes{6, 3, 1}), {kSignatures[3], channels_last}}) {
    host::BoundCall call = bound({doubling(signature)});
    call.allow_any_order();
    const Arguments arguments({&x});
    call.run(arguments);
    EXPECT_EQ(seen, strides);
    EXPECT_EQ(read, memory.data());
    EXPECT_EQ(written, call.result().outputs[0]->dl.data);
  }
}

TEST_F(MemoryOrder, AnInputInAnotherOrderIsCopiedToTheDeclaredOneAndBack) {
  const Array w({2, 3, 2}, {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11});
  bound({doubling("f(w: mut f32[N, C, L] channels_last) -> ()", {.flags = DLOP_OP_STRIDED})}).run({&w}, {});
  EXPECT_EQ(seen, channels_last);
  EXPECT_EQ(w.values, doubled);
}

TEST_F(MemoryOrder, ARunRepeatsInTheSameOrder) {
  for (const char* signature : kSignatures) {
    for (const bool any_order : {false, true}) {
      SCOPED_TRACE(signature);
      host::BoundCall call = bound({doubling(signature)});
      call.allow_any_order(any_order);
      Floats zeros(12);
      const Borrowed first(zeros.data(), x.sizes, channels_last);
      call.run(Arguments({&first}));
      Floats result(12);
      call.run_again({memory.data(), result.data()});
      const Borrowed y(result.data(), x.sizes, any_order ? channels_last : row_major);
      EXPECT_EQ(elements(&y), doubled);
    }
  }
}

TEST_F(MemoryOrder, AWriteRepeatsInPlace) {
  host::BoundCall call = bound({doubling("f(x: mut f32[...]) -> ()")});
  Floats other(12, 1);
  const Borrowed first(other.data(), x.sizes, channels_last);
  call.run({&first}, {});
  call.run_again({memory.data()});
  EXPECT_EQ(written, memory.data());
  EXPECT_EQ(elements(&x), doubled);
  EXPECT_EQ(other, Floats(12, 2));
}

TEST_F(MemoryOrder, GradientsKeepTheOrderOnlyIfThatIsAllowed) {
  host::BoundCall call = bound({doubling("f(x: mut f32[...]) -> ()", {.backward = "g"}),
                                doubling("g(grad_new_x: f32[...]) -> (grad_x: f32[...])")});
  for (const bool any_order : {false, true, false}) {
    call.allow_any_order(any_order);
    const Arguments gradients({&x});
    call.run_backward(Arguments({&x}), gradients);
    EXPECT_EQ(strides_of(call.result().outputs[0]), any_order ? channels_last : row_major);
    EXPECT_EQ(elements(call.result().outputs[0]), doubled);
  }
}

TEST_F(MemoryOrder, AGradientInAnyOrderIsSummedWhereItsInputWasBroadcast) {
  host::BoundCall call = bound({doubling("f(b: f32[...], x: f32[...]) -> (y: f32[...])", {.backward = "g"}),
                                doubling("g(grad_y: f32[...]) -> (grad_b: f32[...])")});
  call.allow_any_order();
  const Array b({3, 1});
  const Arguments gradients({&x});
  call.run_backward(Arguments({&b, &x}), gradients);
  EXPECT_EQ(elements(call.result().outputs[0]), (Floats{28, 44, 60}));
}

}  // namespace

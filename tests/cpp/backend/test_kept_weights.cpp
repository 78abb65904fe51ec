// A helper packs a vouched weight once. These tests see that by changing the weight behind the host's back.
#include <gtest/gtest.h>

#include <algorithm>

#include "array.h"
#include "script.h"

namespace {

constexpr int64_t kSide = 128;

void fill(Array& array, float value) { std::ranges::fill(array.values, value); }

void expect_packed_once(const char* plugin, const Sizes& x_shape, const Sizes& w_shape) {
  host::BoundCall call(host::Context(), *host::load(plugin, DLOP_LOAD_REPLACE).ops[0]);
  Array x(x_shape), w(w_shape), y(x_shape);
  fill(x, 1);
  const auto weight_used = [&](float now) {
    fill(w, now);
    call.run(Arguments({&x, &w}, {&y}));
    EXPECT_EQ(y.values, Floats(y.values.size(), y.values[0]));
    return y.values[0] / kSide;
  };
  EXPECT_EQ(weight_used(1), 1);
  EXPECT_EQ(weight_used(2), 2);
  w.flags = DLOP_TENSOR_VOUCHED;
  EXPECT_EQ(weight_used(3), 3);
  EXPECT_EQ(weight_used(4), 3);
  ++w.version;
  EXPECT_EQ(weight_used(5), 5);
  ++w.identity;
  EXPECT_EQ(weight_used(6), 6);
  EXPECT_EQ(weight_used(7), 6);
  w.flags = 0;
  EXPECT_EQ(weight_used(8), 8);
}

TEST(KeptWeights, GemmPacksOnce) { expect_packed_once(GEMM_RELU_PLUGIN, {40, kSide}, {kSide, kSide}); }

TEST(KeptWeights, ConvPacksOnce) {
  expect_packed_once(CONV_RELU_PLUGIN, {2, kSide, 5, 5}, {kSide, kSide, 1, 1});
}

// y = x @ the square matrix at `b`, whose rows are `stride` apart.
DlopStatus multiply(const DlopCall& call, void* b, int64_t stride = kSide) {
  const Borrowed matrix(b, {kSide, kSide}, {stride, 1});
  const DlopGemm gemm{sizeof gemm, &call.inputs[0]->dl, &matrix.dl, &call.outputs[0]->dl, nullptr, 1};
  return call.resource->gemm(call.resource, &gemm);
}

class KeptParts : public testing::Test {
 protected:
  KeptParts() { fill(x_, 1); }

  float weight_used(host::BoundCall& call, const DlopTensor& w) {
    call.run(Arguments({&x_, &w}, {&y_}));
    return y_.values[0] / kSide;
  }

  Array x_{{40, kSide}};
  Array y_{{40, kSide}};
};

TEST_F(KeptParts, EachPartOfAnInputHasItsOwnCopy) {
  int64_t expert = 0;
  host::BoundCall call(host::Context(),
                       load_op("f(x: f32[M, K], w: f32[E, K, K]) -> (y: f32[M, K])", [&](auto& made) {
                         return multiply(made, &element(made.inputs[1], expert * kSide * kSide));
                       }));
  Array w({3, kSide, kSide});
  w.flags = DLOP_TENSOR_VOUCHED;
  for (int64_t i = 0; i < 3; ++i) std::fill_n(&w.values[i * kSide * kSide], kSide * kSide, i + 1);
  for (int round = 0; round < 2; ++round) {
    for (expert = 0; expert < 3; ++expert) EXPECT_EQ(weight_used(call, w), expert + 1);
    fill(w, 9);
  }
}

TEST_F(KeptParts, NothingIsKeptFromTheGapsOfAnInput) {
  Array both({kSide, 2 * kSide});
  host::BoundCall call(host::Context(),
                       load_ops({{"f(x: f32[M, K], w: f32[R, K]) -> (y: f32[M, K])",
                                  [&](auto& made) { return multiply(made, &both.values[kSide], 2 * kSide); },
                                  {.flags = DLOP_OP_STRIDED}}}));
  both.values.resize((kSide + 1) * 2 * kSide);
  Borrowed left(both.values.data(), {kSide + 1, kSide}, {2 * kSide, 1});
  left.flags = DLOP_TENSOR_VOUCHED;
  for (const float value : {1.0F, 2.0F}) {
    fill(both, value);
    EXPECT_EQ(weight_used(call, left), value);
  }
}

TEST_F(KeptParts, NothingIsKeptFromAnInputThatTheKernelWrites) {
  float next = 0;
  host::BoundCall call(host::Context(),
                       load_op("f(x: f32[M, K], w: mut f32[K, K]) -> (y: f32[M, K])", [&](auto& made) {
                         std::fill_n(&element(made.inputs[1], 0), kSide * kSide, ++next);
                         return multiply(made, made.inputs[1]->dl.data);
                       }));
  Array w({kSide, kSide});
  w.flags = DLOP_TENSOR_VOUCHED;
  EXPECT_EQ(weight_used(call, w), 1);
  EXPECT_EQ(weight_used(call, w), 2);
}

}  // namespace

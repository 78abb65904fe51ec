// The choice of code for a GEMM or a convolution, for CPUs that this machine may not be.
#include <gtest/gtest.h>

#include <vector>

#include "backend/cpu/onednn/paths.h"
#include "base/layout.h"

namespace dlop::impl::cpu {
namespace {

using Sizes = std::vector<int64_t>;

constexpr Instructions kAvx2{};
constexpr Instructions kVnni{.vnni = true};
constexpr Instructions kAvx512Bf16{.vnni = true, .bf16 = true};
constexpr Instructions kAmx{.vnni = true, .bf16 = true, .f16 = true, .amx = true};

enum class Stored { kKN, kNK };

std::pair<GemmCode, int64_t> gemm_path(Instructions has, DLDataType in, DLDataType out, int64_t m, int64_t n,
                                       int64_t k, Stored stored = Stored::kKN) {
  const View a(nullptr, {}, in, {{1, m, k}});
  const View b(nullptr, {}, in == kU8 ? kI8 : in, {{1, k, n}});
  const View c(nullptr, {}, out, {{1, m, n}});
  if (stored == Stored::kNK) b.strides[1] = 1, b.strides[2] = k;
  const GemmPath path = choose_gemm_path({sizeof(DlopGemm), &a, &b, &c, nullptr, 1}, has);
  return {path.code, path.depth};
}

std::pair<GemmCode, int64_t> onednn(int64_t depth) { return {GemmCode::kOneDnn, depth}; }

TEST(GemmPaths, ATransformersLinearsKeepTheNarrowKernels) {
  for (const Instructions has : {kAvx512Bf16, kAmx}) {
    for (const Stored stored : {Stored::kKN, Stored::kNK}) {
      EXPECT_EQ(gemm_path(has, kBf16, kBf16, 128, 3072, 768, stored), onednn(768));
      EXPECT_EQ(gemm_path(has, kBf16, kF32, 197, 50257, 576, stored), onednn(576));
      EXPECT_EQ(gemm_path(has, kI8, kF32, 128, 768, 3072, stored), onednn(3072));
    }
  }
}

TEST(GemmPaths, KIsPaddedWhereOneDnnIsWrong) {
  EXPECT_EQ(gemm_path(kAmx, kBf16, kBf16, 64, 128, 785), onednn(786));
  EXPECT_EQ(gemm_path(kAmx, kBf16, kBf16, 64, 128, 785, Stored::kNK), onednn(786));
  EXPECT_EQ(gemm_path(kAmx, kI8, kF32, 17, 63, 199), onednn(256));
  EXPECT_EQ(gemm_path(kAmx, kU8, kF32, 17, 63, 96), onednn(128));
  EXPECT_EQ(gemm_path(kAmx, kI8, kF32, 17, 63, 199, Stored::kNK), onednn(200));
}

TEST(GemmPaths, AllElseIsDlopsOwn) {
  for (const Instructions has : {kAvx2, kVnni, kAvx512Bf16, kAmx}) {
    for (const auto& [in, out] : {std::pair{kF32, kF32}, {kF64, kF64}, {kF16, kF16}, {kI8, kI32}}) {
      EXPECT_EQ(gemm_path(has, in, out, 128, 768, 768).first, GemmCode::kPacked);
      EXPECT_EQ(gemm_path(has, in, out, 8, 768, 768).first, GemmCode::kStreamed);
      EXPECT_EQ(gemm_path(has, in, out, 768, 1, 768).first, GemmCode::kStreamed);
    }
    EXPECT_EQ(gemm_path(has, kBf16, kBf16, 1, 4096, 4096, Stored::kNK).first, GemmCode::kStreamed);
  }
  EXPECT_EQ(gemm_path(kVnni, kBf16, kBf16, 128, 768, 768).first, GemmCode::kPacked);
  EXPECT_EQ(gemm_path(kAvx2, kI8, kF32, 128, 768, 768).first, GemmCode::kPacked);
}

// It has the same stride, padding and dilation along each axis.
struct Conv : DlopConv {
  Conv(DLDataType dtype, const Sizes& x_shape, const Sizes& w_shape, int64_t step, int64_t margin,
       int64_t spacing, DlopConvPass which = DLOP_CONV_FORWARD)
      : DlopConv{.pass = which, .stride = {1, 1, 1}, .dilation = {1, 1, 1}},
        input(nullptr, {}, dtype, x_shape),
        weight(nullptr, {}, dtype, w_shape) {
    x = &input;
    w = &weight;
    groups = input.shape[1] / weight.shape[1];
    for (int axis = 0; axis < input.ndim - 2; ++axis)
      stride[axis] = step, padding[axis] = margin, dilation[axis] = spacing;
  }

  View input;
  View weight;
};

DLDataType conv_dtype(Instructions has, DLDataType dtype, const Sizes& x_shape, const Sizes& w_shape,
                      int64_t stride, int64_t padding, int64_t dilation = 1) {
  return choose_conv_dtype(Conv(dtype, x_shape, w_shape, stride, padding, dilation), has);
}

TEST(ConvPaths, OrdinaryLayersKeepTheNarrowKernels) {
  for (const auto& [has, dtype] : {std::pair{kAvx512Bf16, kBf16}, {kAmx, kBf16}, {kAmx, kF16}}) {
    EXPECT_TRUE(conv_dtype(has, dtype, {16, 3, 224, 224}, {64, 3, 7, 7}, 2, 3) == dtype);
    EXPECT_TRUE(conv_dtype(has, dtype, {1, 512, 7, 7}, {512, 512, 3, 3}, 1, 1) == dtype);
    EXPECT_TRUE(conv_dtype(has, dtype, {1, 256, 14, 14}, {512, 256, 1, 1}, 2, 0) == dtype);
    EXPECT_TRUE(conv_dtype(has, dtype, {1, 96, 112, 112}, {96, 1, 3, 3}, 2, 1) == dtype);
    EXPECT_TRUE(conv_dtype(has, dtype, {1, 576, 1, 1}, {144, 576, 1, 1}, 1, 0) == dtype);
    EXPECT_TRUE(conv_dtype(has, dtype, {1, 256, 33, 33}, {256, 256, 3, 3}, 1, 12, 12) == dtype);
  }
}

TEST(ConvPaths, AllElseIsWidened) {
  for (const DLDataType dtype : {kBf16, kF16}) {
    EXPECT_TRUE(conv_dtype(kAmx, dtype, {1, 3, 1, 32, 32}, {48, 3, 3, 3, 3}, 1, 1) == kF32);
    EXPECT_TRUE(conv_dtype(kAmx, dtype, {1, 8, 1, 2, 5}, {6, 4, 2, 2, 2}, 1, 1, 2) == kF32);
    EXPECT_TRUE(conv_dtype(kAmx, dtype, {1, 2, 1}, {4, 1, 2}, 4, 1) == kF32);
    // Each rule alone, in the last dimension: the kernel's reach, the stride and the padding.
    EXPECT_TRUE(conv_dtype(kAmx, dtype, {1, 8, 9, 4}, {8, 8, 3, 3}, 1, 1, 2) == kF32);
    EXPECT_TRUE(conv_dtype(kAmx, dtype, {1, 8, 9, 3}, {8, 8, 3, 3}, 4, 1) == kF32);
    EXPECT_TRUE(conv_dtype(kAmx, dtype, {1, 8, 9, 9}, {8, 8, 5, 3}, 1, 2) == kF32);
    EXPECT_TRUE(conv_dtype(kAmx, dtype, {1, 16, 90}, {16, 1, 31}, 1, 8) == kF32);
    EXPECT_TRUE(conv_dtype(kVnni, dtype, {1, 64, 56, 56}, {64, 64, 3, 3}, 1, 1) == kF32);
  }
}

bool onednn_gets_weight_gradient(const Sizes& x_shape, const Sizes& w_shape, int64_t stride, int64_t padding,
                                 int64_t dilation = 1) {
  const Conv conv(kF32, x_shape, w_shape, stride, padding, dilation, DLOP_CONV_GRAD_WEIGHT);
  return onednn_may_convolve(conv);
}

TEST(ConvPaths, AWeightsGradientHasStricterRules) {
  EXPECT_TRUE(onednn_gets_weight_gradient({16, 3, 224, 224}, {64, 3, 7, 7}, 2, 3));
  EXPECT_TRUE(onednn_gets_weight_gradient({1, 64, 8, 28, 28}, {128, 64, 3, 3, 3}, 2, 1));
  EXPECT_TRUE(onednn_gets_weight_gradient({1, 256, 33, 33}, {256, 256, 3, 3}, 1, 12, 12));
  EXPECT_FALSE(onednn_gets_weight_gradient({2, 8, 90}, {8, 8, 5}, 2, 24, 12));
  EXPECT_FALSE(onednn_gets_weight_gradient({3, 17, 31, 31}, {3, 17, 31, 31}, 2, 15));
  EXPECT_FALSE(onednn_gets_weight_gradient({1, 16, 7, 9, 9}, {16, 16, 7, 7, 7}, 2, 3));
  EXPECT_FALSE(onednn_gets_weight_gradient({1, 16, 1, 9, 9}, {16, 16, 3, 3, 3}, 1, 1));
  for (const int64_t dilation : {1, 2}) {
    const Conv conv(kBf16, {2, 24, 8, 224}, {24, 24, 3, 3}, 1, dilation, dilation, DLOP_CONV_GRAD_WEIGHT);
    EXPECT_TRUE(choose_conv_dtype(conv, kAmx) == (dilation == 1 ? kBf16 : kF32));
  }
}

}  // namespace
}  // namespace dlop::impl::cpu

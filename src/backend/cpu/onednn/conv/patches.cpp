// The input's patches are spread out as columns, which makes each pass a GEMM.
#include "backend/cpu/onednn/conv/patches.h"

#include <numeric>

#include "backend/cpu/onednn/gemm/product.h"

namespace dlop::impl::cpu {
namespace {

constexpr int64_t kPatchElements = 1 << 19;  // spread out at a time, unless one line of the output has more
constexpr int64_t kGrain = 16384;

struct Axis {
  // Where in the input a tap falls for an output's place. It may be in the padding.
  int64_t source(int64_t place, int64_t tap) const { return place * stride - padding + tap * dilation; }
  bool inside(int64_t place) const { return place >= 0 && place < input; }

  int64_t input = 1;
  int64_t kernel = 1;
  int64_t output = 1;
  int64_t stride = 1;
  int64_t padding = 0;
  int64_t dilation = 1;
};

// Any convolution, as one in three dimensions.
struct Geometry {
  explicit Geometry(const DlopConv& conv) {
    const int rank = conv.x->ndim - 2;
    for (int i = 0; i < rank; ++i) {
      const Axis& axis =
          axes[3 - rank + i] = {conv.x->shape[2 + i], conv.w->shape[2 + i], conv.y->shape[2 + i],
                                conv.stride[i],       conv.padding[i],      conv.dilation[i]};
      inputs *= axis.input;
      taps *= axis.kernel;
      outputs *= axis.output;
    }
  }

  // Calls `pair(patch_element, input_element)` over one channel's patches for some lines of the output.
  // The second is null in the padding.
  template <typename T, typename Pair>
  void pair_up(T* patches, T* channel, int64_t first_line, int64_t lines, const Pair& pair) const {
    const auto [depth, height, width] = axes;
    for (int64_t tap = 0; tap < taps; ++tap) {
      const int64_t tap_x = tap % width.kernel;
      const int64_t tap_y = tap / width.kernel % height.kernel;
      const int64_t tap_z = tap / width.kernel / height.kernel;
      for (int64_t line = first_line; line < first_line + lines; ++line) {
        const int64_t z = depth.source(line / height.output, tap_z);
        const int64_t y = height.source(line % height.output, tap_y);
        T* row =
            depth.inside(z) && height.inside(y) ? channel + (z * height.input + y) * width.input : nullptr;
        for (int64_t i = 0; i < width.output; ++i) {
          const int64_t x = width.source(i, tap_x);
          pair(*patches++, row != nullptr && width.inside(x) ? row + x : nullptr);
        }
      }
    }
  }

  std::array<Axis, 3> axes;
  int64_t inputs = 1;  // of one channel
  int64_t taps = 1;
  int64_t outputs = 1;
};

template <typename T>
T* elements(const DLTensor* tensor) {
  return static_cast<T*>(tensor->data);
}

template <typename T>
void multiply_patches(Launch& launch, int threads, const DlopConv& conv, const Geometry& geometry) {
  const DLDataType dtype = conv.x->dtype;
  const int64_t channels = conv.x->shape[1];
  const int64_t filters = conv.w->shape[0] / conv.groups;  // these two are a group's
  const int64_t patch = conv.w->shape[1] * geometry.taps;
  const int64_t outputs = geometry.outputs;
  const int64_t width = geometry.axes[2].output;
  const int64_t all_lines = outputs / width;
  const int64_t most_lines =
      std::clamp<int64_t>(kPatchElements / width / (channels * geometry.taps), 1, all_lines);
  const View spread = launch.scratch(dtype, {{channels, geometry.taps, most_lines, width}});
  T* patches = elements<T>(&spread);
  const Matrices weights{elements<T>(conv.w), dtype, conv.groups, filters, patch, filters * patch, patch};

  for (int64_t image = 0; image < conv.x->shape[0]; ++image) {
    for (int64_t line = 0; line < all_lines; line += most_lines) {
      const int64_t lines = std::min(most_lines, all_lines - line);
      const int64_t places = lines * width;
      T* x = elements<T>(conv.x) + image * channels * geometry.inputs;
      T* y = elements<T>(conv.y) + image * conv.w->shape[0] * outputs + line * width;
      const auto pair_up = [&](const auto& pair) {
        launch.parallel_for(channels, divide_up(kGrain, geometry.taps * places),
                            [&](int64_t begin, int64_t end) {
                              for (int64_t i = begin; i < end; ++i) {
                                geometry.pair_up(patches + i * geometry.taps * places,
                                                 x + i * geometry.inputs, line, lines, pair);
                              }
                            });
      };
      const Matrices results{y, dtype, conv.groups, filters, places, filters * outputs, outputs};
      const Matrices columns{patches, dtype, conv.groups, patch, places, patch * places, places};
      if (conv.pass == DLOP_CONV_GRAD_INPUT) {
        multiply_packed(launch, threads, {weights.transposed(), results, columns});
        pair_up([](T term, T* total) {
          if (total != nullptr) *total += term;
        });
        continue;
      }
      pair_up([](T& element, const T* input) { element = input != nullptr ? *input : 0; });
      if (conv.pass == DLOP_CONV_FORWARD) {
        multiply_packed(launch, threads, {weights, columns, results, {.beta = 1}});
      } else {
        multiply_packed(launch, threads, {results, columns.transposed(), weights, {.beta = 1}});
      }
    }
  }
}

// Starts y from the bias, or sums the bias's gradient.
template <typename T>
void do_bias(const DlopConv& conv, int64_t outputs) {
  const int64_t channels = conv.y->shape[1];
  for (int64_t plane = 0; plane < conv.y->shape[0] * channels; ++plane) {
    T* y = elements<T>(conv.y) + plane * outputs;
    T& bias = elements<T>(conv.bias)[plane % channels];
    if (conv.pass == DLOP_CONV_FORWARD) {
      std::fill_n(y, outputs, bias);
    } else {
      bias = static_cast<T>(std::reduce(y, y + outputs, plane < channels ? 0.0 : bias));
    }
  }
}

template <typename T>
void convolve(Launch& launch, int threads, const DlopConv& conv) {
  const Geometry geometry(conv);
  const DLTensor* written = std::array{conv.y, conv.x, conv.w}[conv.pass];
  std::fill_n(elements<T>(written), element_count(*written), 0);
  if (conv.bias != nullptr) do_bias<T>(conv, geometry.outputs);
  multiply_patches<T>(launch, threads, conv, geometry);
  const Matrices result = Matrices::flat(written->data, written->dtype, element_count(*written));
  transform(launch, result, result, {.activation = conv.activation});
}

}  // namespace

void convolve_by_patches(Launch& launch, int threads, const DlopConv& conv) {
  (conv.x->dtype == kF64 ? convolve<double> : convolve<float>)(launch, threads, conv);
}

}  // namespace dlop::impl::cpu

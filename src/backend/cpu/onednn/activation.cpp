// Activations and their slopes, with PyTorch's results for NaN, which oneDNN's do not all give.
#include <dlop/plugin/activations.hpp>

#include "backend/cpu/onednn/elements.h"
#include "backend/cpu/onednn/plans.h"

// The C library's functions, declared so that loops call their vector forms in libmvec.
namespace vector_math {
#define DLOP_VECTOR_FUNCTION(name)                                                                  \
  _Pragma("omp declare simd notinbranch") [[gnu::const]] float name(float) noexcept asm(#name "f"); \
  _Pragma("omp declare simd notinbranch") [[gnu::const]] double name(double) noexcept asm(#name)
DLOP_VECTOR_FUNCTION(exp);
DLOP_VECTOR_FUNCTION(erf);
DLOP_VECTOR_FUNCTION(tanh);
#undef DLOP_VECTOR_FUNCTION
}  // namespace vector_math

namespace dlop::impl::cpu {
namespace {

struct VectorMath {
  static auto exp(auto x) { return vector_math::exp(x); }
  static auto erf(auto x) { return vector_math::erf(x); }
  static auto tanh(auto x) { return vector_math::tanh(x); }
};

template <DlopActivation kWhich>
using Formula = detail::activation::Formula<kWhich, VectorMath>;

// Calls `code(which, i)` for each element of a tile, in vector code, with the activation as a constant.
template <DlopActivation kWhich = DLOP_ACTIVATION_RELU, typename Code>
void for_each_lane(DlopActivation activation, int64_t count, const Code code) {
  if (activation == kWhich) {
    with_isa(allowed_isa(), [=](auto /*bytes*/) {
      for (int64_t first = 0; first < count; first += kTileStep) {
#pragma omp simd
        for (int i = 0; i < kTileStep; ++i) code(std::integral_constant<DlopActivation, kWhich>{}, first + i);
      }
    });
  } else if constexpr (kWhich < DLOP_ACTIVATION_TANH) {
    for_each_lane<kWhich + 1>(activation, count, code);
  }
}

template <typename T>
void gradient_tiles(const DlopActivate& request, int64_t begin, int64_t end) {
  const DLDataType dtype = request.x->dtype;
  Tile<T> x;
  Tile<T> grad;
  for (int64_t first = begin; first < end; first += kTile) {
    const int64_t count = std::min(kTile, end - first);
    load_tile(dtype, request.x->data, first, count, x);
    load_tile(dtype, request.grad->data, first, count, grad);
    for_each_lane(request.activation, count, [xs = x.data(), grads = grad.data()](auto which, int64_t i) {
      grads[i] = Formula<which()>::gradient(xs[i], grads[i]);
    });
    store_tile(grad, dtype, request.y->data, first, count);
  }
}

// It is so cheap that a trip through tiles would double its cost.
void relu_gradient_f32(const DlopActivate& request, int64_t begin, int64_t end) {
  const auto* x = static_cast<const float*>(request.x->data);
  const auto* grad = static_cast<const float*>(request.grad->data);
  auto* y = static_cast<float*>(request.y->data);
  with_isa(allowed_isa(), [=](auto /*bytes*/) {
#pragma omp simd
    for (int64_t i = begin; i < end; ++i) y[i] = Formula<DLOP_ACTIVATION_RELU>::gradient(x[i], grad[i]);
  });
}

class ActivatePlan final : public Plan<DlopActivate> {
 public:
  void run(Launch& launch, const DlopActivate& request) override {
    const DLDataType dtype = request.x->dtype;
    const int64_t count = element_count(*request.x);
    if (request.grad == nullptr) {
      return transform(launch, Matrices::flat(request.x->data, dtype, count),
                       Matrices::flat(request.y->data, dtype, count), {.activation = request.activation});
    }
    auto tiles = dtype == kF64 ? gradient_tiles<double> : gradient_tiles<float>;
    if (dtype == kF32 && request.activation == DLOP_ACTIVATION_RELU) tiles = relu_gradient_f32;
    launch.parallel_for(count, grain_of(request.activation),
                        [&](int64_t begin, int64_t end) { tiles(request, begin, end); });
  }
};

}  // namespace

template <typename T>
void activate_run(DlopActivation activation, const T* from, T* to, int64_t count) {
  for_each_lane(activation, count, [=](auto which, int64_t i) { to[i] = Formula<which()>::value(from[i]); });
}

template void activate_run(DlopActivation, const float*, float*, int64_t);
template void activate_run(DlopActivation, const double*, double*, int64_t);

std::unique_ptr<Plan<DlopActivate>> plan_activate(const DlopActivate& /*activate*/) {
  return std::make_unique<ActivatePlan>();
}

}  // namespace dlop::impl::cpu

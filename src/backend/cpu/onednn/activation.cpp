// Activations and their slopes, with PyTorch's results for NaN, which oneDNN's do not all give.
#include <dlop/plugin/activations.hpp>
#include <dlop/plugin/simd/exponential.hpp>

#include "backend/cpu/onednn/elements.h"
#include "backend/cpu/onednn/plans.h"

namespace dlop::impl::cpu {
namespace {

// Stores `function(formula, vectors...)` of the arrays `from`.
template <DlopActivation kWhich = DLOP_ACTIVATION_RELU, typename Function, typename T, typename... From>
void apply(DlopActivation activation, Function function, int64_t count, T* to, const From*... from) {
  if (activation == kWhich) {
    with_isa(allowed_isa(), [=](auto bytes) {
      using V = simd::Vector<T, bytes()>;
      const auto step = [=](int64_t at, int64_t lanes) {
        function(detail::activation::Formula<kWhich>(), V::load(from + at, lanes)...).store(to + at, lanes);
      };
      int64_t at = 0;
      for (const int64_t end = count; at + V::kLanes <= end; at += V::kLanes) step(at, V::kLanes);
      if (at < count) step(at, count - at);
    });
  } else if constexpr (kWhich < DLOP_ACTIVATION_TANH) {
    apply<kWhich + 1>(activation, function, count, to, from...);
  }
}

template <typename T>
void gradient_run(DlopActivation activation, const T* x, const T* grad, T* to, int64_t count) {
  const auto gradient = [](auto formula, const auto& at, const auto& of) { return formula.gradient(at, of); };
  apply(activation, gradient, count, to, x, grad);
}

template <typename T>
void gradient_range(const DlopActivate& request, int64_t begin, int64_t end) {
  const DLDataType dtype = request.x->dtype;
  if (dtype.bits > 16 && request.activation != DLOP_ACTIVATION_NONE) {
    const auto start = [&](const DLTensor* tensor) { return static_cast<T*>(tensor->data) + begin; };
    return gradient_run(request.activation, start(request.x), start(request.grad), start(request.y),
                        end - begin);
  }
  Tile<T> x;
  Tile<T> grad;
  for (int64_t first = begin; first < end; first += kTile) {
    const int64_t count = std::min(kTile, end - first);
    load_tile(dtype, request.x->data, first, count, x);
    load_tile(dtype, request.grad->data, first, count, grad);
    gradient_run(request.activation, x.data(), grad.data(), grad.data(), count);
    store_tile(grad, dtype, request.y->data, first, count);
  }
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
    const auto range = dtype == kF64 ? gradient_range<double> : gradient_range<float>;
    launch.parallel_for(count, grain_of(request.activation),
                        [&](int64_t begin, int64_t end) { range(request, begin, end); });
  }
};

}  // namespace

template <typename T>
void activate_run(DlopActivation activation, const T* from, T* to, int64_t count) {
  apply(activation, [](auto formula, const auto& x) { return formula.value(x); }, count, to, from);
}

template void activate_run(DlopActivation, const float*, float*, int64_t);
template void activate_run(DlopActivation, const double*, double*, int64_t);

std::unique_ptr<Plan<DlopActivate>> plan_activate(const DlopActivate& /*activate*/) {
  return std::make_unique<ActivatePlan>();
}

}  // namespace dlop::impl::cpu

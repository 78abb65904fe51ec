// Activations and epilogues, with PyTorch's results for NaN.
#include <dlop/plugin/activations.hpp>

#include "backend/cuda/operations.h"
#include "backend/cuda/scalars.h"

namespace dlop::impl::cuda {
namespace {

using detail::activation::Formula;

// These choose the formula as the kernel runs, so that one kernel serves all activations.
template <typename T, DlopActivation kWhich = DLOP_ACTIVATION_RELU>
DLOP_DEVICE T value_of(DlopActivation which, T x) {
  if constexpr (kWhich > DLOP_ACTIVATION_TANH) {
    return x;
  } else {
    return which == kWhich ? Formula<kWhich>::value(x) : value_of<T, kWhich + 1>(which, x);
  }
}

template <typename T, DlopActivation kWhich = DLOP_ACTIVATION_RELU>
DLOP_DEVICE T gradient_of(DlopActivation which, T x, T grad) {
  if constexpr (kWhich > DLOP_ACTIVATION_TANH) {
    return grad;
  } else {
    return which == kWhich ? Formula<kWhich>::gradient(x, grad) : gradient_of<T, kWhich + 1>(which, x, grad);
  }
}

// A thread takes 16 bytes of each tensor, in one access if it can.
template <typename T>
struct ActivatePack {
  static constexpr int kSize = 16 / sizeof(T);
  struct alignas(16) Pack {
    T values[kSize];
  };

  DLOP_DEVICE Pack read(const T* data, int64_t first) const {
    if (first < packed) return *reinterpret_cast<const Pack*>(data + first);
    Pack pack{};
    for (int j = 0; j < kSize; ++j) {
      if (first + j < count) pack.values[j] = data[first + j];
    }
    return pack;
  }

  DLOP_DEVICE void operator()(int64_t i) const {
    const int64_t first = i * kSize;
    Pack pack = read(x, first);
    if (grad == nullptr) {
      DLOP_UNROLL
      for (int j = 0; j < kSize; ++j) pack.values[j] = T(value_of<Wide<T>>(which, pack.values[j]));
    } else {
      const Pack grads = read(grad, first);
      DLOP_UNROLL
      for (int j = 0; j < kSize; ++j) {
        pack.values[j] = T(gradient_of<Wide<T>>(which, pack.values[j], grads.values[j]));
      }
    }
    if (first < packed) {
      *reinterpret_cast<Pack*>(y + first) = pack;
      return;
    }
    for (int j = 0; j < kSize; ++j) {
      if (first + j < count) y[first + j] = pack.values[j];
    }
  }

  const T* x;
  const T* grad;
  T* y;
  int64_t count;
  int64_t packed;  // elements before this lie in whole, aligned packs
  DlopActivation which;
};

template <typename T>
void activate_as(Launch& launch, const DlopActivate& request) {
  constexpr int kSize = ActivatePack<T>::kSize;
  const auto* x = static_cast<const T*>(request.x->data);
  const auto* grad = request.grad != nullptr ? static_cast<const T*>(request.grad->data) : nullptr;
  auto* y = static_cast<T*>(request.y->data);
  const int64_t count = element_count(*request.x);
  const auto address = [](const T* data) { return reinterpret_cast<uintptr_t>(data); };
  const bool aligned = (address(x) | address(grad) | address(y)) % 16 == 0;
  for_each(launch, (count + kSize - 1) / kSize,
           ActivatePack<T>{x, grad, y, count, aligned ? count - count % kSize : 0, request.activation});
}

struct Strided {
  explicit Strided(const DLTensor& tensor)
      : data(tensor.data),
        dtype(tensor.dtype),
        strides{tensor.strides[0], tensor.strides[1], tensor.strides[2]} {}

  DLOP_DEVICE int64_t offset(int64_t batch, int64_t row, int64_t column) const {
    return batch * strides[0] + row * strides[1] + column * strides[2];
  }

  void* data;
  DLDataType dtype;
  int64_t strides[3];
};

template <typename T>
struct TransformElement {
  DLOP_DEVICE void operator()(uint64_t i) const {
    const int64_t column = i % columns;
    const int64_t row = i / columns % rows;
    const int64_t batch = i / columns / rows;
    const int64_t at = to.offset(batch, row, column);
    T value = alpha * load<T>(from.dtype, from.data, from.offset(batch, row, column));
    if (a_scale != nullptr) value *= *a_scale * *b_scale;
    if (beta != 0) value += beta * load<T>(to.dtype, to.data, at);
    if (bias != nullptr) value += load<T>(to.dtype, bias, bias_dimension == 1 ? row : column);
    store(to.dtype, to.data, at, value_of<T>(activation, value));
  }

  Strided from;
  Strided to;
  uint64_t rows;
  uint64_t columns;
  T alpha;
  T beta;
  const void* bias;
  int bias_dimension;
  DlopActivation activation;
  const float* a_scale;
  const float* b_scale;
};

template <typename T>
void transform_as(Launch& launch, const DLTensor& from, const DLTensor& to, const Epilogue& epilogue) {
  for_each(launch, element_count(to),
           TransformElement<T>{
               Strided(from), Strided(to), static_cast<uint64_t>(to.shape[1]),
               static_cast<uint64_t>(to.shape[2]), static_cast<T>(epilogue.alpha),
               static_cast<T>(epilogue.beta), epilogue.bias != nullptr ? epilogue.bias->data : nullptr,
               epilogue.bias_dimension, epilogue.activation, epilogue.scales[0], epilogue.scales[1]});
}

}  // namespace

void activate(Launch& launch, const DlopActivate& request) {
  const DLDataType dtype = request.x->dtype;
  if (dtype == kF32) return activate_as<float>(launch, request);
  if (dtype == kF64) return activate_as<double>(launch, request);
  dtype == kF16 ? activate_as<f16>(launch, request) : activate_as<bf16>(launch, request);
}

void transform(Launch& launch, const DLTensor& from, const DLTensor& to, const Epilogue& epilogue) {
  const bool wide = from.dtype == kF64 || to.dtype == kF64 || to.dtype == kI32;
  (wide ? transform_as<double> : transform_as<float>)(launch, from, to, epilogue);
}

}  // namespace dlop::impl::cuda

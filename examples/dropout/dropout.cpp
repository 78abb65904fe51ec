// Random ops. An element's numbers depend only on the call's key and the element's index, so any split into
// threads gives the same bits, and the backward draws the forward's mask again instead of storing it.
#include "element.hpp"

using dlop::Input, dlop::OpResource, dlop::Output;

// y[i] = element(x[i], the random number for i)
template <class T, class Element>
void generate_on_cpu(OpResource& res, const T* x, T* y, int64_t size, Element element) {
  const dlop::RandomKey key = res.random();
  res.parallel_for(size, 1 << 13, [&](int64_t begin, int64_t end) {
    constexpr int64_t kTile = 1024;
    float numbers[kTile];
    for (; begin < end; begin += kTile) {
      const int64_t count = end - begin < kTile ? end - begin : kTile;
      Element::kNormal ? key.fill_normal(begin, count, numbers) : key.fill_uniform(begin, count, numbers);
      dlop::vectorized([&] {
        const auto local = element;  // a copy that no store to `y` can change, as vector code needs
        for (int64_t i = 0; i < count; ++i) y[begin + i] = local(x[begin + i], numbers[i]);
      });
    }
  });
}

// One entry point for both devices. Where there is no nvcc, the plugin is built with the CPU's path alone.
template <template <class> class Element, class... Attributes>
void generate(OpResource& res, Input x, Output y, Attributes... attributes) {
  if constexpr (dlop::with_cuda) {
    if (x.device().device_type == kDLCUDA) return generate_on_gpu<Element>(res, x, y, attributes...);
  }
  dlop::dispatch_float(x.dtype(), [&](auto zero) {
    using T = decltype(zero);
    generate_on_cpu(res, x.data<T>(), y.data<T>(), y.numel(), Element<T>{attributes...});
  });
}

DLOP_LIBRARY(dropout, lib) {
  lib.def(
         "dropout(x: T[...], p: float = 0.5) -> (y: T[...] reuses x)"
         " where T: f32 | f64 | f16 | bf16, 0 <= p <= 1")
      .doc("Zeroes each element with probability p, and divides the others by 1 - p.")
      .compute<generate<Drop, double>>(dlop::built_devices)
      .draws(1)
      .backward("dropout_backward");

  lib.def(
         "dropout_backward(grad_y: T[...], p: float) -> (grad_x: T[...] reuses grad_y)"
         " where T: f32 | f64 | f16 | bf16, 0 <= p <= 1")
      .doc("The gradient of dropout: the same op again, under the forward's key.")
      .compute<generate<Drop, double>>(dlop::built_devices)
      .draws(1);

  lib.def("uniform(like: T[...]) -> (y: T[...] reuses like) where T: f32 | f64 | f16 | bf16")
      .doc("Uniform numbers in [0, 1), with up to 24 random bits each, in the shape and dtype of `like`.")
      .compute<generate<Uniform>>(dlop::built_devices)
      .draws(1);

  lib.def("normal(like: T[...]) -> (y: T[...] reuses like) where T: f32 | f64 | f16 | bf16")
      .doc("Standard normal numbers, of at most f32's precision, in the shape and dtype of `like`.")
      .compute<generate<Normal>>(dlop::built_devices)
      .draws(2);
}

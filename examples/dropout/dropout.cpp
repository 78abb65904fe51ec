// Random ops. An element's numbers depend only on the call's key and the element's index, so any split into
// threads gives the same bits, and the backward draws the forward's mask again instead of storing it.
#include <dlop/plugin/philox.h>

#include "element.hpp"

using dlop::Input, dlop::OpResource, dlop::Output;

// y[i] = element(i, the number that Fill makes for i)
template <auto Fill, template <class> class Element, class T>
void generate(OpResource& res, Output y, Element<T> element) {
  const DlopRandomKey key = res.random();
  T* out = y.data<T>();
  res.parallel_for(y.numel(), 1 << 13, [&](int64_t begin, int64_t end) {
    constexpr int64_t kTile = 1024;
    float numbers[kTile];
    for (; begin < end; begin += kTile) {
      const int64_t count = end - begin < kTile ? end - begin : kTile;
      Fill(key, begin, count, 0, numbers);
      dlop::vectorized([&] {
        const auto local = element;  // a copy that no store to `out` can change, as vector code needs
        for (int64_t i = 0; i < count; ++i) out[begin + i] = local(begin + i, numbers[i]);
      });
    }
  });
}

void dropout(OpResource& res, Input x, double p, Output y) {
  dlop::dispatch_float(x.dtype(), [&](auto zero) {
    using T = decltype(zero);
    generate<dlop_random_fill_uniform>(res, y, Drop<T>(x.data<T>(), p));
  });
}

void uniform(OpResource& res, Input /*like*/, Output y) {
  dlop::dispatch_float(
      y.dtype(), [&](auto zero) { generate<dlop_random_fill_uniform>(res, y, Uniform<decltype(zero)>()); });
}

void normal(OpResource& res, Input /*like*/, Output y) {
  dlop::dispatch_float(
      y.dtype(), [&](auto zero) { generate<dlop_random_fill_normal>(res, y, Normal<decltype(zero)>()); });
}

DLOP_LIBRARY(dropout, lib) {
  lib.def(
         "dropout(x: T[...], p: float = 0.5) -> (y: T[...] reuses x)"
         " where T: f32 | f64 | f16 | bf16, 0 <= p <= 1")
      .doc("Zeroes each element with probability p, and divides the others by 1 - p.")
      .compute<dropout>()
      .draws(1)
      .backward("dropout_backward");

  lib.def(
         "dropout_backward(grad_y: T[...], p: float) -> (grad_x: T[...] reuses grad_y)"
         " where T: f32 | f64 | f16 | bf16, 0 <= p <= 1")
      .doc("The gradient of dropout: the same op again, under the forward's key.")
      .compute<dropout>()
      .draws(1);

  lib.def("uniform(like: T[...]) -> (y: T[...] reuses like) where T: f32 | f64 | f16 | bf16")
      .doc("Uniform numbers in [0, 1), with up to 24 random bits each, in the shape and dtype of `like`.")
      .compute<uniform>()
      .draws(1);

  lib.def("normal(like: T[...]) -> (y: T[...] reuses like) where T: f32 | f64 | f16 | bf16")
      .doc("Standard normal numbers, of at most f32's precision, in the shape and dtype of `like`.")
      .compute<normal>()
      .draws(2);
}

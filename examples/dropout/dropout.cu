// The same ops on the GPU. One run of Philox gives four neighbouring elements a draw each, so a thread takes
// those four.
#include <dlop/plugin/philox.h>

#include <dlop/plugin/cuda.hpp>

#include "element.hpp"

template <class T>
struct alignas(4 * sizeof(T)) Four {
  T values[4];
};

template <class T, class Element>
void launch_groups(dlop::OpResource& res, const T* x, T* y, int64_t count, Element element) {
  const DlopRandomKey key = res.random();
  const auto skipped = static_cast<int64_t>(key.first % 4);  // a shard may start inside a group
  const bool aligned =
      skipped == 0 &&
      (reinterpret_cast<uintptr_t>(x) | reinterpret_cast<uintptr_t>(y)) % sizeof(Four<T>) == 0;

  dlop::launch(res, count == 0 ? 0 : (skipped + count + 3) / 4, [=] __device__(int64_t group) {
    const DlopRandomBlock bits = dlop_random_block(key, key.first / 4 + group, 0);
    const DlopRandomBlock more = Element::kNormal ? dlop_random_block(key, key.first / 4 + group, 1) : bits;
    float numbers[4];
    for (int j = 0; j < 4; ++j) {
      numbers[j] = Element::kNormal ? dlop_normal_from_bits(bits.words[j], more.words[j])
                                    : dlop_uniform_from_bits(bits.words[j]);
    }

    const int64_t first = 4 * group - skipped;
    if (aligned && first + 4 <= count) {
      Four<T> four = reinterpret_cast<const Four<T>*>(x)[group];
      for (int j = 0; j < 4; ++j) four.values[j] = element(four.values[j], numbers[j]);
      reinterpret_cast<Four<T>*>(y)[group] = four;
      return;
    }
    for (int j = 0; j < 4; ++j) {
      if (first + j >= 0 && first + j < count) y[first + j] = element(x[first + j], numbers[j]);
    }
  });
}

template <template <class> class Element, class... Attributes>
void generate_on_gpu(dlop::OpResource& res, dlop::Input x, dlop::Output y, Attributes... attributes) {
  dlop::dispatch_float(x.dtype(), [&](auto zero) {
    using T = decltype(zero);
    launch_groups(res, x.data<T>(), y.data<T>(), y.numel(), Element<T>{attributes...});
  });
}

template void generate_on_gpu<Drop>(dlop::OpResource&, dlop::Input, dlop::Output, double);
template void generate_on_gpu<Uniform>(dlop::OpResource&, dlop::Input, dlop::Output);
template void generate_on_gpu<Normal>(dlop::OpResource&, dlop::Input, dlop::Output);

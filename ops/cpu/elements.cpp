// Dropout and casts.
#include "cpu/loops.hpp"
#include "dropout.hpp"

namespace standard::cpu {

void dropout(OpResource& res, const Input& x, double p, const Output& y) {
  dlop::dispatch_float(x.dtype(), [&]<class T>(T) {
    const Dropout<T> drop(p);
    const dlop::RandomKey key = res.random();
    res.parallel_for(x.numel(), kElementsPerThread / 4, [&](int64_t at, int64_t end) {
      constexpr int64_t kTile = 1024;
      uint32_t bits[kTile];
      for (; at < end; at += kTile) {
        const int64_t count = std::min(kTile, end - at);
        key.fill_bits(at, count, bits);
        const auto body = [drop, draws = +bits, from = x.data<T>() + at, to = y.data<T>() + at](int64_t i) {
          to[i] = drop(from[i], draws[i]);
        };
        each(count, body);
      }
    });
  });
}

void cast(OpResource& res, const Input& x, const Output& y) {
  dlop::dispatch_float(x.dtype(), [&]<class From>(From) {
    dlop::dispatch_float(y.dtype(), [&]<class To>(To) {
      const From* from = x.data<From>();
      To* to = y.data<To>();
      res.parallel_for(x.numel(), 2 * kElementsPerThread, [&](int64_t begin, int64_t end) {
        convert(Row<To>(to + begin, end - begin), Row<const From>(from + begin, end - begin));
      });
    });
  });
}

}  // namespace standard::cpu

// Measures the vector layer's functions against the C library's wider ones, on each instruction set of this
// CPU.
#include <cmath>
#include <cstring>
#include <dlop/simd.hpp>
#include <limits>
#include <vector>

namespace {

namespace simd = dlop::simd;
using dlop::Input, dlop::Output, dlop::Str;

// clang-format off
#define UNARY(X) X(exp) X(exp2) X(expm1) X(log) X(log2) X(log10) X(log1p) X(sigmoid) X(tanh) X(sinh) X(cosh) \
  X(asinh) X(acosh) X(atanh) X(erf) X(erfc) X(cbrt) X(sin) X(cos) X(tan) X(asin) X(acos) X(atan) X(sqrt) \
  X(rint) X(floor) X(ceil) X(trunc)
#define BINARY(X) X(atan2) X(hypot) X(pow) X(fmod) X(copysign)
// clang-format on

template <class T, class = std::enable_if_t<std::is_floating_point_v<T>>>
T sigmoid(T x) {
  return 1 / (1 + std::exp(-x));
}

// In units of the last place. A zero must have the right sign, and an infinity or a NaN must be just that.
template <class T, class Exact>
double error_of(T ours, Exact exact) {
  using Limits = std::numeric_limits<T>;
  const auto rounded = static_cast<T>(exact);
  if (std::isnan(rounded) || std::isnan(ours)) return std::isnan(rounded) && std::isnan(ours) ? 0 : HUGE_VAL;
  if (std::signbit(ours) != std::signbit(rounded)) return HUGE_VAL;
  if (ours == rounded) return 0;
  if (exact == 0 || std::isinf(exact)) return HUGE_VAL;
  const auto capped = [](Exact x) { return std::fmin(std::fabs(x), Exact{Limits::max()}); };
  const int exponent = std::max(std::ilogb(capped(exact)), Limits::min_exponent - 1);
  return static_cast<double>(
      std::ldexp(std::fabs(capped(ours) - capped(exact)), Limits::digits - 1 - exponent));
}

// The greatest error, and the arguments that give it.
struct Worst {
  double error, x, y;
};

Worst worse(const Worst& a, const Worst& b) { return b.error > a.error ? b : a; }

// `count` is a multiple of 16.
template <class T, class Function>
Worst measure(const T* x, const T* y, int64_t count, Function function) {
  using Exact = std::conditional_t<sizeof(T) == 4, double, long double>;
  std::vector<Exact> exact(count);
  std::vector<T> ours(count);
  for (int64_t i = 0; i < count; ++i) exact[i] = function(Exact{x[i]}, Exact{y[i]});
  Worst worst{};
  for (int bytes = 16; bytes <= dlop::detail::vector_bytes(); bytes *= 2) {
    dlop::detail::with_width(bytes, [&](auto width) {
      using V = simd::Vector<T, decltype(width)::value>;
      for (int64_t i = 0; i < count; i += V::kLanes) function(V::load(x + i), V::load(y + i)).store(&ours[i]);
    });
    for (int64_t i = 0; i < count; ++i) {
      // Most are within one unit, which is quick to see.
      const Exact gap = std::fabs(ours[i] - exact[i]);
      if (gap < std::fabs(exact[i]) * std::numeric_limits<T>::epsilon() / 2) continue;
      worst = worse(worst, {error_of(ours[i], exact[i]), x[i], y[i]});
    }
  }
  return worst;
}

template <class T>
Worst measure_named(Str name, const T* x, const T* y, int64_t count) {
  using namespace std;  // for the reference; a vector finds dlop's functions by its type
#define CASE(f) \
  if (name == #f) return measure(x, y, count, [](auto a, auto /*b*/) { return f(a); });
  UNARY(CASE)
#undef CASE
#define CASE(f) \
  if (name == #f) return measure(x, y, count, [](auto a, auto b) { return f(a, b); });
  BINARY(CASE)
  dlop::fail(DLOP_INVALID_ARGUMENT, "there is no function '%s'", name.c_str());
}

void on_some(Input x, Input y, Str name, Output worst) {
  dlop::dispatch<float, double>(x.dtype(), [&](auto zero) {
    using T = decltype(zero);
    const Worst found = measure_named(name, x.data<T>(), y.data<T>(), x.numel());
    std::memcpy(worst.data<double>(), &found, sizeof found);
  });
}

void on_every(dlop::OpResource& res, Str name, int64_t step, Output worst) {
  constexpr int64_t kBlock = 1024;
  const auto of_blocks = [&](int64_t block, int64_t end) {
    Worst found{};
    for (float x[kBlock]; block < end; ++block) {
      for (int64_t i = 0; i < kBlock; ++i) {
        const auto bits = static_cast<uint32_t>((block * kBlock + i) * step);
        std::memcpy(x + i, &bits, sizeof bits);
      }
      found = worse(found, measure_named(name, x, x, kBlock));
    }
    return found;
  };
  const Worst found = res.parallel_reduce((int64_t{1} << 32) / kBlock / step, 1, of_blocks, worse);
  std::memcpy(worst.data<double>(), &found, sizeof found);
}

}  // namespace

DLOP_LIBRARY(simd_errors, lib) {
  lib.def("on_some(x: T[N], y: T[N], name: str) -> (worst: f64[3]) where T: f32 | f64, N % 16 == 0")
      .compute<on_some>();
  lib.def("on_every(name: str, step: int) -> (worst: f64[3]) where step >= 1")
      .doc("Of every `step`-th f32, in the order of their bits.")
      .compute<on_every>();
}

// What only a C++ author can write.
#include <dlop/elementwise.hpp>

template <class T>
constexpr T cube(T x) {
  return x * x * x;
}

constexpr auto series = [](auto x, dlop::Attribute scale) {
  dlop::Value sum = 0;
  for (int i = 1; i <= 3; ++i) sum += cube(x) / i;
  x *= scale;
  return sum - x;
};

constexpr auto polar = [](auto x, auto y) { return dlop::Values{hypot(x, y), atan2(y, x)}; };

constexpr auto sign = [](auto x) { return dlop::copysign(1, x); };
constexpr auto sign_vjp = [](auto x, auto grad) { return where(abs(x) <= 1 && x != 0, grad, 0); };

DLOP_LIBRARY(elementwise, lib) {
  dlop::elementwise<series>(lib, " series ( x ,\n scale: float = 2 ) ");
  dlop::elementwise<polar>(lib, "polar(x, y) -> (radius, angle)");
  dlop::elementwise<sign, sign_vjp>(lib, "sign(x)");
}

// One scalar function gives the op, its gradient, its vector loops and its CUDA kernels.
#include <dlop/elementwise.hpp>

constexpr auto relu3 = [](auto x) {
  return dlop::where(x < 0, 0, dlop::where(x < 1, x * x * x / 3, x - 2.0 / 3));
};

DLOP_LIBRARY(relu3, lib) {
  dlop::elementwise<relu3>(lib, "relu3(x) -> (y)").doc("A ReLU whose corner is rounded by a cubic.");
}

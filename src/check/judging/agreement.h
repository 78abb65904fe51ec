// Compares an op's results with what another way of computing them gives.
//
// No fixed tolerance does for that: a sum that cancels, a steep function or a tie makes right results differ
// by any amount. So where two differ, the other way runs again on inputs that are moved by a few roundings.
// The op may be off by as much as that moves the result.
#pragma once

#include "check/calls/case.h"

namespace dlop::impl::check {

// Gives results as Runner::run does, in any dtypes, or nothing if it cannot. The inputs are a case's, but
// their floats may have been moved, and are then f64.
using Oracle = std::function<std::optional<Tensors>(const Tensors& inputs)>;

struct Margin {
  double steps = 1024;  // roundings of f32 that a result may be off by. The 16-bit types always get 4
  double least = 0;     // of a tensor's largest value, whatever the dtype
  // The least rounding, even in f64, where a kernel may well have constants and attributes in f32.
  double finest = 0x1p-26;
};

struct Disagreement {
  std::string where;  // "'y'[2]"
  double got;
  double expected;
  double allowed;
  double scale;  // the largest expected value of that tensor
  DLDataType dtype;

  // "'y'[2] is 3, where f64 gives 4 +- 0.01"
  std::string words(std::string_view other) const;
};

// The one that lies furthest outside its tolerance, in the first tensor that has any. Where the oracle's
// value is not finite, or is near the end of the dtype's range, any result will do.
std::optional<Disagreement> disagreement(const Case& test, const Tensors& got, const Oracle& oracle,
                                         const Margin& margin = {});

// What the op gives for `inputs`, once they are rounded to the dtypes that `test` has. Nothing if it refuses.
std::optional<Tensors> run_on(const Case& test, const Tensors& inputs);
// `tensors` in the dtypes of `model`.
Tensors in_dtypes_of(const Tensors& model, Tensors tensors);

}  // namespace dlop::impl::check

// Values far from the usual ones, which lie in (-2, 2).
#pragma once

#include "check/calls/checked_op.h"

namespace dlop::impl::check {

// Each float becomes `scale * value + offset`, where its domain allows that. The default changes nothing.
struct Extreme {
  double scale = 1;
  double offset = 0;
  int input = -1;  // the param whose floats change, or -1 for all

  // False if no value can change. `ranges` and `inputs` are those of a call.
  bool apply(const Signature& signature, const std::vector<Range>& ranges, Tensors& inputs) const;
  // The values that lie `part` of the way from the usual ones to these.
  Extreme partly(double part) const { return {std::pow(scale, part), offset * part, input}; }
  // How far from zero they go.
  double reach() const { return 2 * scale + std::abs(offset); }
  // "with 'x' scaled by 64"
  std::string words(const Signature& signature) const;
};

// The params that may take floats, or the first few of many.
std::vector<int> float_params(const Signature& signature);

// Large, shifted, tiny and zero values, for each input alone and for all together. The mildest come first.
std::vector<Extreme> extremes_of(const Signature& signature);

}  // namespace dlop::impl::check

// The dimensions along which a call may be mapped or sharded: those of `...`, and those that a `shard` clause
// names. Lists are by position, as in places.h.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "registry/op.h"

namespace dlop::rules {

// What a tensor does when a call runs on slices of an axis: it is sliced along a dimension, or one of these.
enum Role : int8_t {
  kWhole = -1,   // an input that every slice gets whole, or an absent tensor
  kSummed = -2,  // an output that is the sum of the slices' results
  kOnce = -3,    // an input that one slice gets, with zeros for the others; an output that each gives whole
};

struct Axis {
  std::string name;  // "..." for a dimension of the batch
  std::vector<int> inputs;
  std::vector<int> outputs;
};

struct Axes {
  // The inputs' `...` broadcast to `batch_rank` dimensions. An input has the last `depths[position]` of
  // them, or -1 if it is absent or has no `...`.
  int batch_rank = 0;
  std::vector<int> depths;
  // Those of the batch come first, in order, but for any of size 1 and any that a `mut` input lacks.
  std::vector<Axis> shards;
};

// Its arguments are those of Inference::run, and it refuses inputs as that does.
Axes axes_of(const impl::Op& form, const DlopAttr* attrs, std::span<const DlopShape> inputs,
             int32_t num_symbols, uint64_t changing = 0);

// Whether one call can serve all entries of a mapped dimension, with that put before the call's `...`. If
// not, the op must run once for each entry. `inputs` has the shapes of one entry, from which `axes` came.
bool folds(const DlopOp& form, const Axes& axes, std::span<const DlopShape> inputs,
           const std::vector<bool>& mapped);

}  // namespace dlop::rules

#pragma once

#include <array>
#include <span>
#include <string>
#include <vector>

#include "registry/bindings.h"
#include "registry/input_matcher.h"
#include "registry/op.h"

namespace dlop::impl {

// How many inputs a call of `op` has, once optional ones that were left off the end are counted. Refuses a
// `given` number that cannot be right.
int input_count(const Op& op, int given);

// How many outputs it has. Refuses attributes that give a list a length out of range.
int output_count(const Op& op, const DlopAttr* attrs, size_t num_inputs);

// Refuses a caller's shapes whose ranks or dimensions are out of range.
void check_shapes(const Op& op, std::span<const DlopShape> inputs, int32_t num_symbols);

// Validates a call's shapes and dtypes and works out its outputs', for numbers and symbols alike. Its
// memory is reused, so results last until the next run.
class Inference {
 public:
  // Refuses attributes that no inputs could make right.
  void check_attrs(const Op& op, const DlopAttr* attrs);

  // `inputs` has `input_count` entries, each with a rank in range and a known dtype.
  //
  // Bit i of `changing` is set if attribute i, which is not DLOP_ATTR_PARAM_FIXED, is known only at run time.
  // Then its ints are DlopDims, or it is None, and the checks that need its value are left to the run.
  void run(const Op& op, const DlopAttr* attrs, std::span<const DlopShape> inputs, int32_t num_symbols,
           uint64_t changing = 0);

  std::span<const DlopShape> outputs() const { return outputs_; }
  const InputMatcher& inputs() const { return matcher_; }
  const DimTable& table() const { return bindings_.table(); }

 private:
  struct Callback;

  void infer_output(int output);
  void run_callback(const Op& op, std::span<const DlopShape> inputs);

  Bindings bindings_;
  InputMatcher matcher_;
  std::vector<DlopShape> outputs_;
  std::vector<std::array<DlopDim, DLOP_MAX_RANK>> output_dims_;
};

}  // namespace dlop::impl

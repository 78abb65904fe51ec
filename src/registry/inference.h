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

// Validates a call's shapes and dtypes and works out its outputs', for numbers and symbols alike. Its
// memory is reused, so results last until the next run.
class Inference {
 public:
  // Refuses attributes that no inputs could make right.
  void check_attrs(const Op& op, const DlopAttr* attrs);

  // `inputs` has `input_count` entries, each with a rank in range and a known dtype.
  void run(const Op& op, const DlopAttr* attrs, std::span<const DlopShape> inputs, int32_t num_symbols);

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

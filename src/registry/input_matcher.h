#pragma once

#include <span>
#include <vector>

#include "registry/bindings.h"

namespace dlop::impl {

// Checks a call's inputs against a signature, and binds its names to their sizes and dtypes.
class InputMatcher {
 public:
  // `inputs` has an entry for each param, variadic ones spread out, and must outlast the use of this.
  void match(Bindings& bindings, std::span<const DlopShape> inputs);

  // What the `...` of all inputs broadcast to, and how many dimensions one input has there.
  std::span<const DlopDim> batch() const { return batch_; }
  int batch_rank(int input) const { return batch_ranks_[input]; }
  // A type variable's dtype; `bits` is 0 if it is unbound.
  DLDataType dtype(int type_variable) const { return types_[type_variable].dtype; }

 private:
  struct BoundType {
    DLDataType dtype;
    int input;
  };

  const TensorSpec& spec_of(int input) const { return signature_->inputs[places_.index(input)]; }
  std::string name_of(int input) const { return name_at(signature_->inputs, input, inputs_.size()); }
  // Whether an earlier tensor has given this dimension its sizes.
  bool is_settled(const DimSpec& spec, int input) const;
  std::span<const DlopDim> sizes_of(const DimSpec& spec, int input) const;

  void match_dtype(int input);
  template <typename Visit>
  void walk(int input, Visit visit);
  void bind_dims(int input);
  void check_computed_dims(int input);
  void broadcast(int input, std::span<const DlopDim> dims);

  // "f32[K=64, N]": the input's type, with what other inputs have settled filled in.
  std::string expected(int input) const;
  [[noreturn]] void mismatch(int input, std::string_view reason) const;
  [[noreturn]] void mismatch_with(int input, int other) const;

  Bindings* bindings_ = nullptr;
  const Signature* signature_ = nullptr;
  std::span<const DlopShape> inputs_;
  rules::Places places_;
  std::vector<BoundType> types_;
  std::vector<DlopDim> batch_;
  std::vector<int> batch_owners_;  // the input that set each size of the batch
  std::vector<int> batch_ranks_;
};

}  // namespace dlop::impl

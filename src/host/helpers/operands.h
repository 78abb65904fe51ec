// Checks the tensors that a kernel hands to a helper, and stages them through workspace.
#pragma once

#include "base/sized.h"
#include "host/helpers.h"

namespace dlop::impl {

// Runs a helper's `work`, and puts the helper's name before any Error.
template <typename Work>
void run_helper(const char* name, const Work& work) {
  try {
    work();
  } catch (const Error&) {
    rethrow_about(name);
  }
}

template <typename Request>
Request read_request(const Request* given) {
  if (given == nullptr) refuse("the request must not be null");
  if (given->struct_size < sizeof given->struct_size) {
    refuse("the request's struct_size must be its sizeof, {}; got {}", sizeof *given, given->struct_size);
  }
  return read_sized(given);
}

View checked_input(const HelperSite& site, const DLTensor* tensor, const char* name);
View checked_output(const HelperSite& site, const DLTensor* tensor, const char* name);
void check_float(const DLTensor& tensor, const char* name);
void check_same_dtype(const DLTensor& tensor, const char* name, const DLTensor& model,
                      const char* model_name);
void check_activation(DlopActivation activation);

inline bool is_empty(const DLTensor& tensor) { return element_count(tensor) == 0; }
inline bool is_dense_and_aligned(const DLTensor& tensor) { return is_dense(tensor) && is_aligned(tensor); }

// The bytes from one tensor's first element to another's.
inline int64_t offset_from(const DLTensor& origin, const DLTensor& tensor) {
  return static_cast<int64_t>(reinterpret_cast<uintptr_t>(tensor.data) -
                              reinterpret_cast<uintptr_t>(origin.data));
}

// Puts dimensions of size 1 in front until there are `rank`.
void raise_rank(View& tensor, int rank);

// A dense copy, in workspace, of a tensor that is not empty.
View staged_copy(const HelperSite& site, const DLTensor& tensor);
// Stages a tensor unless it is dense and aligned. Either way, it ends with the strides of a dense one.
void make_dense(const HelperSite& site, View& tensor);
void fill_with_zeros(const HelperSite& site, const DLTensor& tensor);

// Where a helper writes: the kernel's tensor, or a dense stand-in that `finish` copies to it.
class Destination {
 public:
  Destination(const HelperSite& site, const DLTensor& target, bool staged);

  View& view() { return view_; }
  void finish() const;

 private:
  const HelperSite& site_;
  const DLTensor& target_;
  View view_;
};

// There may be nulls among `inputs`.
bool overlaps_any(const DLTensor& target, std::initializer_list<const DLTensor*> inputs);
// A dense and aligned Destination that overlaps none of `inputs`.
Destination dense_destination(const HelperSite& site, const DLTensor& target,
                              std::initializer_list<const DLTensor*> inputs);

}  // namespace dlop::impl

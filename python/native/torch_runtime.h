#pragma once

#include <vector>

#include "errors.h"

namespace dlop::python {

// The PyTorch that the process has imported, reached without linking it.
//
// Asking a tensor a question through Python costs more than a whole call of a small op. So each
// question goes to a function that PyTorch's libraries export, and through Python only in a version
// that lacks that function.
class TorchRuntime {
 public:
  // Without `shortcuts` it uses only what every supported version has.
  TorchRuntime(nb::handle torch, bool shortcuts);

  const DLPackExchangeAPI& exchange() const { return *exchange_; }

  // Whether autograd, in either mode, would follow an operation on `tensor`.
  bool is_tracked(nb::handle tensor) const;
  bool is_strided(nb::handle tensor) const;
  // Whether the values are the negation or the conjugate of what the memory holds.
  bool is_lazy(nb::handle tensor, bool complex) const;
  // Whether the storage is real and reaches the last element of `view`, which is not empty.
  bool has_memory(nb::handle tensor, const DLTensor& view) const;
  void bump_version(nb::handle tensor) const;
  nb::object empty(const DLTensor& like);

 private:
  using Handle = void*;  // the address of an at::Tensor
  template <typename Answer>
  using Question = int32_t (*)(Handle, Answer*);

  struct DtypeCode {
    DLDataType dtype;
    int32_t code;
  };

  Handle handle_of(nb::handle tensor) const { return reinterpret_cast<char*>(tensor.ptr()) + handle_offset_; }
  void find_handle_offset();
  int32_t code_of(DLDataType dtype);

  nb::object torch_;
  nb::object forward_ad_names_;  // the globals of torch.autograd.forward_ad
  nb::object level_name_;
  const DLPackExchangeAPI* exchange_ = nullptr;
  size_t handle_offset_ = 0;
  int32_t strided_ = 0;
  int32_t cpu_ = 0;
  int32_t cuda_ = 0;
  std::vector<DtypeCode> codes_;

  bool (*grad_enabled_)() = nullptr;
  Question<int32_t> layout_ = nullptr;
  Question<int64_t> storage_size_ = nullptr;
  Question<int64_t> storage_offset_ = nullptr;
  int32_t (*empty_strided_)(int64_t, const int64_t*, const int64_t*, int32_t, int32_t, int32_t,
                            Handle*) = nullptr;
  int32_t (*delete_)(Handle) = nullptr;

  // Shortcuts, each of which may be null.
  bool (*requires_grad_)(const void* impl) = nullptr;
  void (*bump_version_)(Handle) = nullptr;
  Question<bool> is_neg_ = nullptr;
  Question<bool> is_conj_ = nullptr;
  int32_t (*to_python_)(Handle, void* type, void** object) = nullptr;
  int32_t (*dtype_code_)(void* dtype, int32_t* code) = nullptr;
};

// Lets tests take the paths that older versions of PyTorch need.
void use_torch_shortcuts(bool shortcuts);

}  // namespace dlop::python

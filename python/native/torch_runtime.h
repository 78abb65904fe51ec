#pragma once

#include <vector>

#include "errors.h"
#include "torch_private.h"

namespace dlop::python {

// The PyTorch that the process has imported, reached without linking it.
//
// Asking a tensor a question through Python costs more than a whole call of a small op. So each
// question goes to a function that PyTorch's libraries export, and through Python only in a version
// that lacks that function.
class TorchRuntime {
 public:
  // It lasts as long as the process.
  static TorchRuntime& get();
  // False until a direct call has met one of PyTorch's tensors.
  static bool is_profiling() {
    return instance != nullptr && instance->has_private_names_ && torch_private::is_profiled();
  }

  // A function of python/dlop/torch/_hooks.py.
  nb::object python(const char* name) const { return hooks_.attr(name); }
  bool has_private_names() const { return has_private_names_; }
  const DLPackExchangeAPI& exchange() const { return *exchange_; }

  // Whether autograd, in either mode, would follow an operation on `tensor`.
  bool is_tracked(nb::handle tensor) const;
  bool is_strided(nb::handle tensor) const;
  // Whether the values are the negation or the conjugate of what the memory holds.
  bool is_lazy(nb::handle tensor, bool complex) const;
  // Whether the storage is real and reaches the last element of `view`, which is not empty.
  bool has_memory(nb::handle tensor, const DLTensor& view) const;
  // Whether the bridge knows this memory as a frozen tensor's.
  bool is_constant(const void* address) const { return is_constant_(address); }
  void bump_version(nb::handle tensor) const;
  nb::object empty(const DLTensor& like);

 private:
  using Handle = torch_private::Handle;
  template <typename Answer>
  using Question = int32_t (*)(Handle, Answer*);

  struct DtypeCode {
    DLDataType dtype;
    int32_t code;
  };

  TorchRuntime();
  int32_t code_of(DLDataType dtype);

  static inline TorchRuntime* instance = nullptr;

  nb::object hooks_;
  bool (*is_constant_)(const void*) = nullptr;
  bool has_private_names_;  // without them, no tensor has a Handle
  const DLPackExchangeAPI* exchange_ = nullptr;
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

  // Older versions lack these.
  Question<bool> is_neg_ = nullptr;
  Question<bool> is_conj_ = nullptr;
  int32_t (*to_python_)(Handle, void* type, void** object) = nullptr;
  int32_t (*dtype_code_)(void* dtype, int32_t* code) = nullptr;
};

}  // namespace dlop::python

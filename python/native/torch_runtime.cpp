#include "torch_runtime.h"

#include <dlfcn.h>

#include <algorithm>

#include "operand.h"

namespace dlop::python {
namespace {

// Larger tensors are made through Python, where a lack of memory is an exception and not a log line.
constexpr int64_t kShortcutBytes = 1 << 20;

[[noreturn]] void unsupported(const char* missing) {
  refuse("needs PyTorch 2.10 or later; this one lacks %s", missing);
}

class Symbols {
 public:
  explicit Symbols(nb::handle module) {
    const nb::bytes path(imported("os", "fsencode")(module.attr("__file__")));
    library_ = dlopen(path.c_str(), RTLD_LAZY | RTLD_NOLOAD);
    if (library_ == nullptr) unsupported("its libraries");
  }

  template <typename Function>
  void find(Function*& function, const char* name) const {
    function = reinterpret_cast<Function*>(dlsym(library_, name));
  }

  template <typename Function>
  void require(Function*& function, const char* name) const {
    find(function, name);
    if (function == nullptr) unsupported(name);
  }

  int32_t constant(const char* name) const {
    int32_t (*get)() = nullptr;
    require(get, name);
    return get();
  }

 private:
  void* library_;
};

template <typename Answer>
Answer ask(int32_t (*question)(void*, Answer*), void* tensor) {
  Answer answer{};
  if (question(tensor, &answer) != 0) refuse("is a kind of tensor that PyTorch cannot describe");
  return answer;
}

}  // namespace

TorchRuntime::TorchRuntime(nb::handle torch, bool shortcuts)
    : torch_(nb::borrow(torch)),
      forward_ad_names_(imported("torch.autograd.forward_ad", "__dict__")),
      level_name_(checked(PyUnicode_InternFromString("_current_level"))) {
  const nb::object capsule = nb::getattr(torch.attr("Tensor"), "__dlpack_c_exchange_api__", nb::none());
  if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api") == 0) unsupported("DLPack's exchange API");
  auto* header =
      static_cast<DLPackExchangeAPIHeader*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  while (header != nullptr && header->version.major != DLPACK_MAJOR_VERSION) header = header->prev_api;
  if (header == nullptr) unsupported("DLPack 1");
  exchange_ = reinterpret_cast<const DLPackExchangeAPI*>(header);

  const Symbols symbols(torch.attr("_C"));
  symbols.require(grad_enabled_, "aoti_torch_grad_mode_is_enabled");
  symbols.require(layout_, "aoti_torch_get_layout");
  symbols.require(storage_size_, "aoti_torch_get_storage_size");
  symbols.require(storage_offset_, "aoti_torch_get_storage_offset");
  symbols.require(empty_strided_, "aoti_torch_empty_strided");
  symbols.require(delete_, "aoti_torch_delete_tensor_object");
  strided_ = symbols.constant("aoti_torch_layout_strided");
  cpu_ = symbols.constant("aoti_torch_device_type_cpu");
  cuda_ = symbols.constant("aoti_torch_device_type_cuda");
  find_handle_offset();
  if (!shortcuts) return;

  symbols.find(is_neg_, "torch_is_neg");
  symbols.find(is_conj_, "torch_is_conj");
  symbols.find(to_python_, "torch_tensor_to_pyobject");
  symbols.find(dtype_code_, "torch_dtype_from_pyobject");
  // The stable interface has neither of these. A mangled name is not found once its arguments change.
  symbols.find(requires_grad_, "_ZNK3c1010TensorImpl13requires_gradEv");
  symbols.find(bump_version_, "_ZN5torch8autograd4impl12bump_versionERKN2at6TensorE");
}

// An at::Tensor is one pointer, which Python shows as `_cdata`. Find where the object keeps it.
void TorchRuntime::find_handle_offset() {
  const nb::object sample = imported("dlop._core.arrays", "torch_sample")();
  const void* impl = PyLong_AsVoidPtr(nb::getattr(sample, "_cdata").ptr());
  const auto size = nb::cast<size_t>(torch_.attr("_C").attr("TensorBase").attr("__basicsize__"));
  for (handle_offset_ = sizeof(PyObject); handle_offset_ < size; handle_offset_ += sizeof(void*)) {
    if (*static_cast<void**>(handle_of(sample)) == impl) return;
  }
  unsupported("a tensor object that dlop can read");
}

bool TorchRuntime::is_tracked(nb::handle tensor) const {
  const bool requires_grad = requires_grad_ != nullptr
                                 ? requires_grad_(*static_cast<void**>(handle_of(tensor)))
                                 : nb::cast<bool>(tensor.attr("requires_grad"));
  if (requires_grad && grad_enabled_()) return true;
  // A forward-mode dual does not require grad, and exists only inside a dual level.
  PyObject* level = PyDict_GetItemWithError(forward_ad_names_.ptr(), level_name_.ptr());
  if (level != nullptr && PyLong_AsLong(level) < 0) return false;
  return nb::cast<bool>(imported("dlop._autograd", "is_dual")(tensor));
}

bool TorchRuntime::is_strided(nb::handle tensor) const { return ask(layout_, handle_of(tensor)) == strided_; }

bool TorchRuntime::is_lazy(nb::handle tensor, bool complex) const {
  const auto has = [&](Question<bool> shortcut, const char* method) {
    return shortcut != nullptr ? ask(shortcut, handle_of(tensor)) : nb::cast<bool>(tensor.attr(method)());
  };
  return has(is_neg_, "is_neg") || (complex && has(is_conj_, "is_conj"));
}

bool TorchRuntime::has_memory(nb::handle tensor, const DLTensor& view) const {
  if (view.data == nullptr) return false;
  const int64_t item_bytes = view.dtype.bits / 8;
  const int64_t first = ask(storage_offset_, handle_of(tensor));
  // A view of a storage with no memory has its offset for an address.
  if (reinterpret_cast<int64_t>(view.data) + static_cast<int64_t>(view.byte_offset) == first * item_bytes) {
    return false;
  }
  int64_t last = first;
  for (int i = 0; i < view.ndim; ++i) last += (view.shape[i] - 1) * view.strides[i];
  return (last + 1) * item_bytes <= ask(storage_size_, handle_of(tensor));
}

void TorchRuntime::bump_version(nb::handle tensor) const {
  if (bump_version_ != nullptr) {
    try {
      return bump_version_(handle_of(tensor));
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
      // It refuses inference tensors, which Python's function accepts.
    }
  }
  torch_.attr("_C").attr("_increment_version")(nb::make_tuple(tensor));
}

int32_t TorchRuntime::code_of(DLDataType dtype) {
  for (const DtypeCode& known : codes_) {
    if (known.dtype.code == dtype.code && known.dtype.bits == dtype.bits) return known.code;
  }
  const nb::object torch_dtype = imported("dlop._core.dtypes", "to_torch")(dlop_dtype_name(dtype));
  codes_.push_back({dtype, ask(dtype_code_, torch_dtype.ptr())});
  return codes_.back().code;
}

// The exchange API's allocator is slower than either way here, and its tensors cannot be resized.
nb::object TorchRuntime::empty(const DLTensor& like) {
  const bool on_cuda = like.device.device_type == kDLCUDA;
  if (to_python_ == nullptr || dtype_code_ == nullptr || (like.device.device_type != kDLCPU && !on_cuda) ||
      size_in_bytes(like) > kShortcutBytes) {
    return imported("dlop._core.arrays", "torch_empty")(shape_tuple(like), dlop_dtype_name(like.dtype),
                                                        static_cast<int>(like.device.device_type),
                                                        like.device.device_id);
  }
  std::array<int64_t, DLOP_MAX_RANK> strides;
  uint64_t stride = 1;
  for (int i = like.ndim - 1; i >= 0; --i) {
    strides[i] = static_cast<int64_t>(stride);
    stride *= std::max<int64_t>(like.shape[i], 1);
  }
  Handle made = nullptr;
  void* object = nullptr;
  if (empty_strided_(like.ndim, like.shape, strides.data(), code_of(like.dtype), on_cuda ? cuda_ : cpu_,
                     like.device.device_id, &made) == 0) {
    to_python_(made, nullptr, &object);
    delete_(made);
  }
  return checked(object != nullptr ? static_cast<PyObject*>(object) : PyErr_NoMemory());
}

}  // namespace dlop::python

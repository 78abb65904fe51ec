#include "torch_runtime.h"

#include <dlfcn.h>
#include <nanobind/stl/pair.h>

#include <algorithm>

#include "operand.h"

namespace dlop::python {
namespace {

using torch_private::handle_of;

// Larger tensors are made through Python, where a lack of memory is an exception and not a log line.
constexpr int64_t kShortcutBytes = 1 << 20;

[[noreturn]] void unsupported(const char* missing) {
  refuse("needs PyTorch 2.10 or later; this one lacks %s", missing);
}

class Symbols {
 public:
  explicit Symbols(nb::handle file) {
    const nb::bytes path(imported("os", "fsencode")(file));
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

TorchRuntime& TorchRuntime::get() {
  // No static's guard: the import lets other threads run, and one that waited here would hold the GIL.
  if (instance == nullptr) [[unlikely]]
    instance = new TorchRuntime;
  return *instance;
}

TorchRuntime::TorchRuntime()
    : hooks_(imported("dlop._core.frameworks", "module_of")("torch")),
      has_private_names_(torch_private::open(python("native_probe")())) {
  const nb::object capsule =
      nb::getattr(imported("torch", "Tensor"), "__dlpack_c_exchange_api__", nb::none());
  if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api") == 0) unsupported("DLPack's exchange API");
  auto* header =
      static_cast<DLPackExchangeAPIHeader*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  while (header != nullptr && header->version.major != DLPACK_MAJOR_VERSION) header = header->prev_api;
  if (header == nullptr) unsupported("DLPack 1");
  exchange_ = reinterpret_cast<const DLPackExchangeAPI*>(header);

  const Symbols symbols(python("LIBRARY"));
  symbols.require(grad_enabled_, "aoti_torch_grad_mode_is_enabled");
  symbols.require(layout_, "aoti_torch_get_layout");
  symbols.require(storage_size_, "aoti_torch_get_storage_size");
  symbols.require(storage_offset_, "aoti_torch_get_storage_offset");
  symbols.require(empty_strided_, "aoti_torch_empty_strided");
  symbols.require(delete_, "aoti_torch_delete_tensor_object");
  strided_ = symbols.constant("aoti_torch_layout_strided");
  cpu_ = symbols.constant("aoti_torch_device_type_cpu");
  cuda_ = symbols.constant("aoti_torch_device_type_cuda");
  is_constant_ =
      reinterpret_cast<decltype(is_constant_)>(PyCapsule_GetPointer(python("IS_CONSTANT").ptr(), nullptr));
  if (!has_private_names_) return;

  symbols.find(is_neg_, "torch_is_neg");
  symbols.find(is_conj_, "torch_is_conj");
  symbols.find(to_python_, "torch_tensor_to_pyobject");
  symbols.find(dtype_code_, "torch_dtype_from_pyobject");
}

bool TorchRuntime::is_tracked(nb::handle tensor) const {
  if (!has_private_names_) return nb::cast<bool>(python("is_tracked")(tensor));
  const Handle handle = handle_of(tensor.ptr());
  return (torch_private::requires_grad(handle) && grad_enabled_()) || torch_private::has_tangent(handle);
}

bool TorchRuntime::is_strided(nb::handle tensor) const {
  return has_private_names_ ? ask(layout_, handle_of(tensor.ptr())) == strided_
                            : nb::cast<bool>(python("is_strided")(tensor));
}

bool TorchRuntime::is_lazy(nb::handle tensor, bool complex) const {
  const auto has = [&](Question<bool> shortcut, const char* method) {
    return shortcut != nullptr ? ask(shortcut, handle_of(tensor.ptr()))
                               : nb::cast<bool>(tensor.attr(method)());
  };
  return has(is_neg_, "is_neg") || (complex && has(is_conj_, "is_conj"));
}

bool TorchRuntime::has_memory(nb::handle tensor, const DLTensor& view) const {
  if (view.data == nullptr) return false;
  const int64_t item_bytes = view.dtype.bits / 8;
  const auto [first, bytes] = has_private_names_
                                  ? std::pair(ask(storage_offset_, handle_of(tensor.ptr())),
                                              ask(storage_size_, handle_of(tensor.ptr())))
                                  : nb::cast<std::pair<int64_t, int64_t>>(python("storage_of")(tensor));
  // A view of a storage with no memory has its offset for an address.
  if (reinterpret_cast<int64_t>(view.data) + static_cast<int64_t>(view.byte_offset) == first * item_bytes) {
    return false;
  }
  int64_t last = first;
  for (int i = 0; i < view.ndim; ++i) last += (view.shape[i] - 1) * view.strides[i];
  return (last + 1) * item_bytes <= bytes;
}

void TorchRuntime::bump_version(nb::handle tensor) const {
  if (has_private_names_) return torch_private::bump_version(handle_of(tensor.ptr()));
  python("bump_version")(tensor);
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
  const int64_t* strides = like.strides;
  constexpr int64_t kUnit = 1;
  if (strides == nullptr) strides = &kUnit;  // of workspace, which has one dimension
  if (to_python_ == nullptr || dtype_code_ == nullptr || (like.device.device_type != kDLCPU && !on_cuda) ||
      size_in_bytes(like) > kShortcutBytes) {
    DLTensor steps = like;
    steps.shape = const_cast<int64_t*>(strides);
    return python("empty")(shape_tuple(like), shape_tuple(steps), dlop_dtype_name(like.dtype),
                           static_cast<int>(like.device.device_type), like.device.device_id);
  }
  Handle made = nullptr;
  void* object = nullptr;
  if (empty_strided_(like.ndim, like.shape, strides, code_of(like.dtype), on_cuda ? cuda_ : cpu_,
                     like.device.device_id, &made) == 0) {
    to_python_(made, nullptr, &object);
    delete_(made);
  }
  return checked(object != nullptr ? static_cast<PyObject*>(object) : PyErr_NoMemory());
}

}  // namespace dlop::python

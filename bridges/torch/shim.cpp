#include "shim.h"

namespace dlop::torch {

Shim shim;

void fail(DlopStatus status, const std::string& message) { throw host::Error(status, message.c_str()); }

template <typename Function>
void Shim::require(Function*& function, const char* name) const {
  if (find(function, name)) return;
  fail(DLOP_UNSUPPORTED, std::string("dlop.torch needs PyTorch 2.10 or later; this one lacks ") + name);
}

int32_t Shim::constant(const std::string& name) const {
  int32_t (*get)() = nullptr;
  require(get, ("aoti_torch_" + name).c_str());
  return get();
}

void Shim::open(const char* path) {
  library = dlopen(path, RTLD_LAZY | RTLD_NOLOAD);
  if (library == nullptr) fail(DLOP_FAILED, "dlop.torch cannot find PyTorch's libraries");
  require(is_defined, "aoti_torch_is_defined");
  require(layout, "aoti_torch_get_layout");
  require(dtype, "aoti_torch_get_dtype");
  require(device_type, "aoti_torch_get_device_type");
  require(device_index, "aoti_torch_get_device_index");
  require(dim, "aoti_torch_get_dim");
  require(sizes, "aoti_torch_get_sizes");
  require(strides, "aoti_torch_get_strides");
  require(storage_size, "aoti_torch_get_storage_size");
  require(storage_offset, "aoti_torch_get_storage_offset");
  require(const_data, "torch_get_const_data_ptr");
  require(mutable_data, "torch_get_mutable_data_ptr");
  require(empty_strided, "aoti_torch_empty_strided");
  require(from_blob, "aoti_torch_create_tensor_from_blob");
  require(reinterpret, "aoti_torch__reinterpret_tensor");
  require(clone, "aoti_torch_clone");
  require(new_handle, "aoti_torch_new_tensor_handle");
  require(new_undefined, "aoti_torch_new_uninitialized_tensor");
  require(delete_tensor, "aoti_torch_delete_tensor_object");
  require(new_list, "torch_new_list_reserve_size");
  require(list_size, "torch_list_size");
  require(list_item, "torch_list_get_item");
  require(list_append, "torch_list_push_back");
  require(delete_list, "torch_delete_list");
  require(string_length, "torch_string_length");
  require(string_text, "torch_string_c_str");
  require(delete_string, "torch_delete_string");
  require(call_dispatcher, "torch_call_dispatcher");
  require(new_library, "aoti_torch_library_init_impl");
  require(library_impl, "torch_library_impl");
  require(parallel_for, "torch_parallel_for");
  require(num_threads, "torch_get_num_threads");
  require(grad_enabled, "aoti_torch_grad_mode_is_enabled");
  find(cuda_stream, "aoti_torch_get_current_cuda_stream");
  find(new_optional, "torch_new_stable_ivalue");
  find(delete_optional, "torch_delete_stable_ivalue");

  cpu = constant("device_type_cpu");
  cuda = constant("device_type_cuda");
  strided = constant("layout_strided");
  sparse_coo = constant("layout_sparse_coo");
  sparse_csr = constant("layout_sparse_csr");
}

DLDataType Shim::dtype_of(int32_t code) const {
  for (const auto& [known, type] : dtypes) {
    if (known == code) return type;
  }
  return {};
}

int32_t Shim::code_of(DLDataType type) const {
  for (const auto& [code, known] : dtypes) {
    if (known.code == type.code && known.bits == type.bits) return code;
  }
  fail(DLOP_UNSUPPORTED, std::string("PyTorch has no dtype ") + dlop_dtype_name(type));
}

Boxed box(Tensor tensor) {
  Handle handle = tensor.release();
  if (handle == nullptr) check(shim.new_undefined(&handle));
  return std::bit_cast<Boxed>(handle);
}

Boxed box_optional(Boxed value) {
  Boxed* cell = nullptr;
  if (shim.new_optional != nullptr) {
    check(shim.new_optional(&cell));
  } else {
    cell = new Boxed;
  }
  *cell = value;
  return std::bit_cast<Boxed>(cell);
}

Boxed box_list(std::span<const Boxed> items) {
  const List list = ask(shim.new_list, items.size());
  for (const Boxed item : items) check(shim.list_append(list, item));
  return std::bit_cast<Boxed>(list);
}

Tensor unbox_tensor(Boxed value) {
  Tensor tensor(std::bit_cast<Handle>(value));
  return ask(shim.is_defined, tensor.get()) ? std::move(tensor) : nullptr;
}

std::optional<Boxed> unbox_optional(Boxed value) {
  auto* cell = std::bit_cast<Boxed*>(value);
  if (cell == nullptr) return std::nullopt;
  const Boxed inner = *cell;
  if (shim.delete_optional != nullptr) {
    shim.delete_optional(cell);
  } else {
    delete cell;
  }
  return inner;
}

Tensor unbox_optional_tensor(Boxed value) {
  const std::optional<Boxed> inner = unbox_optional(value);
  return inner ? unbox_tensor(*inner) : nullptr;
}

std::string unbox_string(Boxed value) {
  const auto handle = std::bit_cast<String>(value);
  std::string text(ask(shim.string_text, handle), ask(shim.string_length, handle));
  shim.delete_string(handle);
  return text;
}

}  // namespace dlop::torch

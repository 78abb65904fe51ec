// PyTorch's stable C interface as of version 2.10, found in the libraries that the process has loaded.
#pragma once

#include <dlfcn.h>

#include <bit>
#include <dlop/host.hpp>
#include <memory>
#include <optional>
#include <span>

namespace dlop::torch {

using Handle = struct TensorObject*;
using List = struct ListObject*;
using String = struct StringObject*;
// One argument or result on the dispatcher's stack. Whoever reads a handle from it owns that handle.
using Boxed = uint64_t;
using BoxedKernel = void (*)(Boxed* stack, uint64_t num_arguments, uint64_t num_results);

// The version whose way of boxing the bridge follows. Later ones adapt to it.
constexpr uint64_t kShimVersion = uint64_t{2} << 56 | uint64_t{10} << 48;

// Each function that returns an int32_t gives 0 on success.
struct Shim {
  // `path` is a loaded file that depends on libtorch.
  void open(const char* path);

  // Leaves `function` null if this PyTorch lacks it.
  template <typename Function>
  bool find(Function*& function, const char* name) const {
    function = reinterpret_cast<Function*>(dlsym(library, name));
    return function != nullptr;
  }
  template <typename Function>
  void require(Function*& function, const char* name) const;
  int32_t constant(const std::string& name) const;

  // `bits` is 0 if dlop has no such dtype.
  DLDataType dtype_of(int32_t code) const;
  int32_t code_of(DLDataType dtype) const;

  void* library;
  std::vector<std::pair<int32_t, DLDataType>> dtypes;
  int32_t cpu, cuda, strided, sparse_coo, sparse_csr;

  int32_t (*is_defined)(Handle, bool*);
  int32_t (*layout)(Handle, int32_t*);
  int32_t (*dtype)(Handle, int32_t*);
  int32_t (*device_type)(Handle, int32_t*);
  int32_t (*device_index)(Handle, int32_t*);
  int32_t (*dim)(Handle, int64_t*);
  int32_t (*sizes)(Handle, int64_t**);
  int32_t (*strides)(Handle, int64_t**);
  int32_t (*storage_size)(Handle, int64_t*);
  int32_t (*storage_offset)(Handle, int64_t*);
  int32_t (*const_data)(Handle, void**);
  int32_t (*mutable_data)(Handle, void**);

  int32_t (*empty_strided)(int64_t, const int64_t*, const int64_t*, int32_t, int32_t, int32_t, Handle*);
  int32_t (*from_blob)(void*, int64_t, const int64_t*, const int64_t*, int64_t, int32_t, int32_t, int32_t,
                       Handle*);
  int32_t (*reinterpret)(Handle, int64_t, const int64_t*, const int64_t*, int64_t, Handle*);
  int32_t (*clone)(Handle, Handle*);
  int32_t (*new_handle)(Handle, Handle*);
  int32_t (*new_undefined)(Handle*);
  int32_t (*delete_tensor)(Handle);

  int32_t (*new_list)(size_t capacity, List*);
  int32_t (*list_size)(List, size_t*);
  int32_t (*list_item)(List, size_t, Boxed*);
  int32_t (*list_append)(List, Boxed);
  int32_t (*delete_list)(List);
  int32_t (*string_length)(String, size_t*);
  int32_t (*string_text)(String, const char**);
  int32_t (*delete_string)(String);

  int32_t (*call_dispatcher)(const char* op, const char* overload, Boxed* stack, uint64_t version);
  int32_t (*new_library)(const char* space, const char* key, const char* file, uint32_t line, void**);
  int32_t (*library_impl)(void* library, const char* op, BoxedKernel, uint64_t version);
  int32_t (*parallel_for)(int64_t, int64_t, int64_t, void (*)(int64_t, int64_t, void*), void*);
  int32_t (*num_threads)(uint32_t*);
  bool (*grad_enabled)();

  int32_t (*cuda_stream)(int32_t device, void**);  // null in a build without CUDA
  int32_t (*new_optional)(Boxed**);                // null before 2.13, where `new` serves
  int32_t (*delete_optional)(Boxed*);              // likewise, with `delete`
};

extern Shim shim;

[[noreturn]] void fail(DlopStatus status, const std::string& message);

inline void check(int32_t status) {
  if (status != 0) [[unlikely]]
    fail(DLOP_FAILED, "a request to PyTorch failed");
}

// The result that `function` gives through its last parameter.
template <typename Subject, typename Answer>
Answer ask(int32_t (*function)(Subject, Answer*), std::type_identity_t<Subject> subject) {
  Answer answer{};
  check(function(subject, &answer));
  return answer;
}

struct DeleteTensor {
  void operator()(Handle tensor) const { shim.delete_tensor(tensor); }
};
using Tensor = std::unique_ptr<TensorObject, DeleteTensor>;

// A null tensor becomes an undefined one, which Python shows as None.
Boxed box(Tensor tensor);
Boxed box_optional(Boxed value);
Boxed box_list(std::span<const Boxed> items);

std::optional<Boxed> unbox_optional(Boxed value);
// Null for an undefined tensor.
Tensor unbox_tensor(Boxed value);
Tensor unbox_optional_tensor(Boxed value);
std::string unbox_string(Boxed value);

template <typename Visit>
void unbox_list(Boxed value, Visit visit) {
  const auto list = std::bit_cast<List>(value);
  for (size_t i = 0, size = ask(shim.list_size, list); i < size; ++i) {
    Boxed item = 0;
    check(shim.list_item(list, i, &item));
    visit(item);
  }
  shim.delete_list(list);
}

}  // namespace dlop::torch

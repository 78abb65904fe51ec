#include "torch_private.h"

#include <dlfcn.h>

namespace dlop::torch_private {
namespace {

namespace nb = nanobind;

// An at::Tensor is one pointer to this. Python shows it as `_cdata`.
using Impl = const struct TensorImpl*;

constexpr const char* kThreadKeys = "_ZN3c104impl26raw_local_dispatch_key_setE";

struct Found {
  void* library;
  bool (*requires_grad)(Impl);
  Handle (*tangent)(Impl, uint64_t level, Handle self);
  void (*bump_version)(Handle);
  PyObject* (*wrap)(Handle);
  bool (*has_callbacks)();

  size_t handle_offset;                // in a Python object
  size_t keys_offset;                  // in an Impl
  std::array<uint64_t, 2> plain_keys;  // of a tensor on the CPU, and on CUDA
  uint64_t version_key;                // which an inference tensor lacks
  Impl undefined;
} found;

template <typename Function>
bool find(Function*& function, const char* name) {
  function = reinterpret_cast<Function*>(dlsym(found.library, name));
  return function != nullptr;
}

uint64_t word_at(const void* object, size_t offset) {
  return *reinterpret_cast<const uint64_t*>(static_cast<const char*>(object) + offset);
}

bool find_word(const void* object, size_t bytes, uint64_t word, size_t& offset) {
  for (offset = 0; offset < bytes; offset += sizeof word) {
    if (word_at(object, offset) == word) return true;
  }
  return false;
}

Impl impl_of(Handle tensor) { return *static_cast<Impl*>(tensor); }

// Inference mode takes keys away, from tensors and from the thread. All else that matters adds some.
bool is_within(uint64_t keys, uint64_t plain) { return (keys & ~plain) == 0; }

}  // namespace

bool open(nb::handle probe) {
  if (probe.is_none()) return false;
  const nb::object sample = probe[1];
  found.library = dlopen(nb::bytes(probe[0]).c_str(), RTLD_LAZY | RTLD_NOLOAD);
  found.plain_keys = {nb::cast<uint64_t>(probe[3]), nb::cast<uint64_t>(probe[4])};
  found.version_key = nb::cast<uint64_t>(probe[5]);
  // Python has seen that the sample has these keys, so the search ends inside its Impl.
  constexpr size_t kMostImplBytes = 512;
  const bool usable =
      found.library != nullptr && dlsym(found.library, kThreadKeys) != nullptr &&
      find(found.requires_grad, "_ZNK3c1010TensorImpl13requires_gradEv") &&
      find(found.tangent, "_ZNK3c1010TensorImpl8_fw_gradEmRKN2at10TensorBaseE") &&
      find(found.bump_version, "_ZN5torch8autograd4impl12bump_versionERKN2at6TensorE") &&
      find(found.has_callbacks, "_ZN2at12hasCallbacksEv") &&
      find(found.wrap, "_Z16THPVariable_WrapRKN2at10TensorBaseE") &&
      find_word(sample.ptr(), nb::cast<size_t>(sample.type().attr("__basicsize__")),
                nb::cast<uint64_t>(probe[2]), found.handle_offset) &&
      find_word(impl_of(handle_of(sample.ptr())), kMostImplBytes, found.plain_keys[0], found.keys_offset);
  if (!usable) return false;
  Handle handle = handle_of(sample.ptr());
  found.undefined = impl_of(found.tangent(impl_of(handle), 0, handle));
  return true;
}

const ThreadKeys& thread_keys() {
  thread_local const void* keys = dlsym(found.library, kThreadKeys);
  return *static_cast<const ThreadKeys*>(keys);
}

bool is_watched() { return !is_within(thread_keys()[0], found.plain_keys[0]); }

bool is_profiled() { return found.has_callbacks(); }

bool is_plain(Handle tensor) {
  const uint64_t keys = word_at(impl_of(tensor), found.keys_offset);
  return is_within(keys, found.plain_keys[0]) || is_within(keys, found.plain_keys[1]);
}

bool requires_grad(Handle tensor) { return found.requires_grad(impl_of(tensor)); }

bool has_tangent(Handle tensor) {
  return impl_of(found.tangent(impl_of(tensor), 0, tensor)) != found.undefined;
}

void bump_version(Handle tensor) {
  if ((word_at(impl_of(tensor), found.keys_offset) & found.version_key) != 0) found.bump_version(tensor);
}

Handle handle_of(PyObject* tensor) { return reinterpret_cast<char*>(tensor) + found.handle_offset; }

PyObject* object_of(Handle tensor) { return found.wrap(tensor); }

}  // namespace dlop::torch_private

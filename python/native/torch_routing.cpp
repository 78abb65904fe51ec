#include "torch_routing.h"

#include <dlfcn.h>

#include <array>
#include <optional>

#include "array_kind.h"

namespace dlop::python {
namespace {

// The dispatch keys that a thread includes and excludes. Autocast, modes and transforms all change them.
using ThreadKeys = std::array<uint64_t, 2>;

// Null in a version of PyTorch that keeps them elsewhere.
const ThreadKeys* thread_keys() {
  thread_local const void* keys = [] {
    void* c10 = dlopen("libc10.so", RTLD_LAZY | RTLD_NOLOAD);
    return c10 != nullptr ? dlsym(c10, "_ZN3c104impl26raw_local_dispatch_key_setE") : nullptr;
  }();
  return static_cast<const ThreadKeys*>(keys);
}

bool is_ordinary(nb::handle tensor) {
  static const nb::handle tensor_type = imported("torch", "Tensor").release();
  static const nb::handle parameter_type = imported("torch.nn", "Parameter").release();
  return tensor.type().is(tensor_type) || tensor.type().is(parameter_type);
}

bool must_see(nb::handle value, bool draws) {
  if (!value.is_valid() || is_plain_numpy_array(value) || torch_kind_of(value) == nullptr) return false;
  static std::optional<ThreadKeys> harmless;  // the last that Python let pass
  const ThreadKeys* keys = thread_keys();
  if (!draws && keys != nullptr && *keys == harmless && is_ordinary(value)) return false;
  if (nb::cast<bool>(imported("dlop._autograd", "torch_must_see")(value, draws))) return true;
  if (keys != nullptr) harmless = *keys;
  return false;
}

}  // namespace

bool torch_must_see(const DlopOp& op, PyObject* const* inputs, bool draws) {
  for (int i = 0; i < op.num_inputs; ++i) {
    const nb::handle input = inputs[i];
    if ((op.inputs[i]->flags & DLOP_PARAM_VARIADIC) == 0) {
      if (must_see(input, draws)) return true;
    } else if (input.is_valid() && (PyList_Check(input.ptr()) || PyTuple_Check(input.ptr()))) {
      for (const nb::handle item : input) {
        if (must_see(item, draws)) return true;
      }
    }
  }
  return false;
}

}  // namespace dlop::python

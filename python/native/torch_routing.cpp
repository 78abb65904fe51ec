#include "torch_routing.h"

#include <optional>

#include "array_kind.h"
#include "rules/places.h"
#include "torch_runtime.h"

namespace dlop::python {
namespace {

bool is_ordinary(nb::handle tensor) {
  static const nb::handle tensor_type = imported("torch", "Tensor").release();
  static const nb::handle parameter_type = imported("torch.nn", "Parameter").release();
  return tensor.type().is(tensor_type) || tensor.type().is(parameter_type);
}

bool must_see(nb::handle value) {
  if (!value.is_valid() || is_plain_numpy_array(value) || torch_kind_of(value) == nullptr) return false;
  const TorchRuntime& runtime = TorchRuntime::get();
  if (!runtime.has_private_names()) return true;
  // Python's answer of False holds for all ordinary tensors, until this thread's dispatch keys change.
  static std::optional<torch_private::ThreadKeys> harmless;
  if (torch_private::thread_keys() == harmless && is_ordinary(value)) return false;
  if (nb::cast<bool>(runtime.python("may_be_watched")(value))) return true;
  harmless = torch_private::thread_keys();
  return false;
}

}  // namespace

bool torch_must_see(const DlopOp& op, PyObject* const* inputs) {
  for (int i = 0; i < op.num_inputs; ++i) {
    const nb::handle input = inputs[i];
    if (!rules::has(*op.inputs[i], DLOP_PARAM_VARIADIC)) {
      if (must_see(input)) return true;
    } else if (input.is_valid() && (PyList_Check(input.ptr()) || PyTuple_Check(input.ptr()))) {
      for (const nb::handle item : input) {
        if (must_see(item)) return true;
      }
    }
  }
  return false;
}

nb::object TorchRoute::call(nb::handle op, PyObject* const* args, size_t count, PyObject* names) {
  const nb::object target = TorchRuntime::get().python("route")(op);
  return checked(PyObject_Vectorcall(target.ptr(), args, count, names));
}

nb::object TorchRoute::call_unwatched(nb::handle op, PyObject* const* args, size_t count, PyObject* names) {
  if (!operator_.is_valid()) operator_ = TorchRuntime::get().python("plain_operator")(op);
  const std::span values(args, count + (names != nullptr ? NB_TUPLE_GET_SIZE(names) : 0));
  const bool plain = std::ranges::all_of(values, [](PyObject* value) {
    return is_ordinary(value) || PyFloat_CheckExact(value) || PyLong_CheckExact(value) || PyBool_Check(value);
  });
  if (!plain || operator_.is_none()) return call(op, args, count, names);
  return checked(PyObject_Vectorcall(operator_.ptr(), args, count, names));
}

}  // namespace dlop::python

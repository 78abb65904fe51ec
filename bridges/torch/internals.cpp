#include "internals.h"

#include "native/torch_private.h"

namespace dlop::torch {
namespace {

nb::handle dtype_named;
nb::handle tensor_type;

}  // namespace

bool open_autograd(nb::handle probe, nb::handle dtype) {
  dtype_named = dtype.inc_ref();
  tensor_type = nb::object(nb::module_::import_("torch").attr("Tensor")).release();
  return torch_private::open(probe);
}

bool is_watched() { return torch_private::is_watched(); }

Need need_of(Handle tensor) {
  if (tensor == nullptr) return Need::kNothing;
  if (!torch_private::is_plain(tensor) || torch_private::has_tangent(tensor)) return Need::kPython;
  return torch_private::requires_grad(tensor) && shim.grad_enabled() ? Need::kRecording : Need::kNothing;
}

void bump_version(Handle tensor) {
  if (tensor != nullptr) torch_private::bump_version(tensor);
}

bool is_tensor(nb::handle object) { return nb::isinstance(object, tensor_type); }

bool has_tangent(nb::handle tensor) {
  return is_tensor(tensor) && torch_private::has_tangent(torch_private::handle_of(tensor.ptr()));
}

nb::object to_python(DLDataType dtype) { return dtype_named(dlop_dtype_name(dtype)); }

nb::object to_python(Handle tensor) {
  if (tensor == nullptr) return nb::none();
  PyObject* object = torch_private::object_of(tensor);
  if (object == nullptr) throw nb::python_error();
  return nb::steal(object);
}

Tensor from_python(nb::handle tensor) {
  if (tensor.is_none()) return nullptr;
  if (!is_tensor(tensor)) throw nb::type_error("expected a tensor");
  return Tensor(ask(shim.new_handle, static_cast<Handle>(torch_private::handle_of(tensor.ptr()))));
}

}  // namespace dlop::torch

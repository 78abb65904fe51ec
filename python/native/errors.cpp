#include "errors.h"

#include <cstdarg>
#include <memory>

namespace dlop::python {
namespace {

[[noreturn]] void raise_named(const char* type, nb::handle message) {
  PyErr_SetObject(imported("dlop._core.errors", type).ptr(), message.ptr());
  throw nb::python_error();
}

const char* exception_name(DlopStatus status) {
  switch (status) {
    case DLOP_INVALID_ARGUMENT:
      return "ArgumentError";
    case DLOP_OUT_OF_MEMORY:
      return "OutOfMemoryError";
    default:
      return "Error";
  }
}

}  // namespace

void refuse(const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  PyObject* message = PyUnicode_FromFormatV(format, arguments);
  va_end(arguments);
  raise_named("ArgumentError", checked(message));
}

void raise(DlopError* error) {
  const std::unique_ptr<DlopError, decltype(&dlop_error_free)> owner(error, dlop_error_free);
  raise_named(exception_name(dlop_error_status(error)),
              checked(PyUnicode_FromFormat("%s", dlop_error_message(error))));
}

nb::object exception_for(DlopStatus status) { return imported("dlop._core.errors", exception_name(status)); }

void blame(const nb::python_error& error, const char* op, const char* argument) {
  const nb::object blamed = imported("dlop._core.errors", "blamed")(error.value(), op, argument);
  PyErr_SetObject(blamed.type().ptr(), blamed.ptr());
  throw nb::python_error();
}

nb::object name_of_type(nb::handle object) {
  PyTypeObject* type = Py_TYPE(object.ptr());
  nb::object name = checked(PyType_GetName(type));
  const nb::object module = nb::getattr(object.type(), "__module__", nb::str("builtins"));
  if (!PyType_HasFeature(type, Py_TPFLAGS_IMMUTABLETYPE) || module.equal(nb::str("builtins"))) return name;
  return checked(PyUnicode_FromFormat("%S.%U", module.ptr(), name.ptr()));
}

nb::object imported(const char* module, const char* name) { return nb::module_::import_(module).attr(name); }

}  // namespace dlop::python

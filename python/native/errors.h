// Raising dlop's Python exceptions. Each travels through C++ as an nb::python_error.
#pragma once

#include <dlop/host.h>
#include <nanobind/nanobind.h>

namespace dlop::python {

namespace nb = nanobind;

// Raises dlop.ArgumentError. The format is PyUnicode_FromFormat's.
[[noreturn, gnu::cold]] void refuse(const char* format, ...);

// Raises the exception that suits the error's status, and frees the error.
[[noreturn, gnu::cold]] void raise(DlopError* error);

nb::object exception_for(DlopStatus status);

inline void check(DlopError* error) {
  if (error != nullptr) raise(error);
}

// Raises `error` again as a dlop.Error about one argument of an op. Code that reads an argument does
// not know its name, so its messages start at the verb: "must be an array".
[[noreturn, gnu::cold]] void blame(const nb::python_error& error, const char* op, const char* argument);

// The name of an object's type, as Python's own messages give it: "list", or "numpy.ndarray".
[[gnu::cold]] nb::object name_of_type(nb::handle object);

// Takes over a new reference from Python's C API, and throws if there is none.
inline nb::object checked(PyObject* result) {
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

// A name in one of the package's modules, which hold all that need not be fast.
nb::object imported(const char* module, const char* name);

}  // namespace dlop::python

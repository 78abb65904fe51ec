#pragma once

#include "errors.h"
#include "registry/op.h"

namespace dlop::python {

// The type `_native.Op`, which is written against Python's C API to make calls cheap.
nb::object make_op_type();

// A subclass that takes the place of dlop's Python class of ops. Python calls its instances
// natively, so only tracers see that class's `__call__`. A class that is written in Python cannot ask for
// that.
nb::object called_natively(nb::handle op_class);

// Ops cross to Python as capsules.
nb::capsule to_handle(const DlopOp& op);
const DlopOp& from_handle(nb::handle handle);

// The extension and libdlop are built together, so it may see the registry's own class.
inline const impl::Op& registered(const DlopOp& op) {
  if (op.struct_size != sizeof op) refuse("the libdlop that this process has loaded is not this package's");
  return static_cast<const impl::Op&>(op);
}

}  // namespace dlop::python

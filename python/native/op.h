#pragma once

#include "errors.h"

namespace dlop::python {

// The type `_native.Op`, which is written against Python's C API to make calls cheap.
nb::object make_op_type();

// Ops cross to Python as capsules.
nb::capsule to_handle(const DlopOp& op);
const DlopOp& from_handle(nb::handle handle);

}  // namespace dlop::python

// src/rules and inference, for Python. python/dlop/_native.pyi has the interface.
#pragma once

#include "errors.h"

namespace dlop::python {

// How many outputs a call has.
int output_count(const DlopOp& op, const DlopAttr* attrs, size_t num_inputs);

void define_rules(nb::module_& module);

}  // namespace dlop::python

// src/rules and inference, for Python. python/dlop/_native.pyi has the interface.
#pragma once

#include "errors.h"

namespace dlop::python {

void define_rules(nb::module_& module);

}  // namespace dlop::python

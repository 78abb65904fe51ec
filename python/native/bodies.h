// The bodies of generated ops: recording one, reading one, and the twin that has its derivatives.
#pragma once

#include "errors.h"

namespace dlop::python {

void define_bodies(nb::module_& module);

}  // namespace dlop::python

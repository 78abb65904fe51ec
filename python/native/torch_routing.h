#pragma once

#include "errors.h"

namespace dlop::python {

// Whether PyTorch must see this call as one of its operators, although no input requires grad: under
// autocast, a mode or a transform, for a tensor subclass, or to replay random numbers. `inputs` has an entry
// for each of the op's, which is null if it was left out. `draws` says that the call needs a new random key.
bool torch_must_see(const DlopOp& op, PyObject* const* inputs, bool draws);

}  // namespace dlop::python

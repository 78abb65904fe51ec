// Which direct calls PyTorch must see as its operators, and the way there.
#pragma once

#include "errors.h"

namespace dlop::python {

// Whether it must, although no input requires grad: under autocast, a mode or a transform, or for a tensor
// subclass. `inputs` has an entry for each of the op's, which is null if it was left out.
bool torch_must_see(const DlopOp& op, PyObject* const* inputs);

// An op's way to its operator. Arguments are as a vectorcall has them.
class TorchRoute {
 public:
  // Python converts the arguments, and fills `out`.
  static nb::object call(nb::handle op, PyObject* const* args, size_t count, PyObject* names);
  // For a call that nothing watches, and whose arguments have been read. With only tensors and numbers, as in
  // a training step, it goes straight to the operator.
  nb::object call_unwatched(nb::handle op, PyObject* const* args, size_t count, PyObject* names);

 private:
  nb::object operator_;  // None if the op's results need converting
};

}  // namespace dlop::python

// What the bridge makes of PyTorch's private names, which python/native/torch_private.h holds. Without them,
// every call takes the way through Python.
#pragma once

#include <nanobind/nanobind.h>

#include "shim.h"

namespace dlop::torch {

namespace nb = nanobind;

// `probe` is for torch_private::open, and `dtype` gives a torch.dtype by dlop's name for it. The rest may be
// used only if this returns true.
bool open_autograd(nb::handle probe, nb::handle dtype);

// Whether a mode, a transform or a tracer is active on this thread.
bool is_watched();

enum class Need : uint8_t { kNothing, kRecording, kPython };
Need need_of(Handle tensor);
// It ignores an absent tensor, and an inference tensor, which has no version.
void bump_version(Handle tensor);

// These need the GIL. None stands for null.
bool is_tensor(nb::handle object);
bool has_tangent(nb::handle tensor);
nb::object to_python(Handle tensor);
nb::object to_python(DLDataType dtype);
Tensor from_python(nb::handle tensor);

}  // namespace dlop::torch

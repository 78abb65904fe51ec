// Every private name of PyTorch that dlop's C++ uses, for both extensions. python/dlop/torch/_private.py has
// those of Python.
//
// They answer what PyTorch's stable interface cannot, at a small part of the cost of asking through Python.
// `open` probes them all, and a mangled name is not found once its arguments change. If it fails, nothing
// else here may be used, and each caller takes its public path through Python.
#pragma once

#include <nanobind/nanobind.h>

#include <array>
#include <cstdint>

namespace dlop::torch_private {

// The address of an at::Tensor, as in the stable interface.
using Handle = void*;

// `probe` is what _private.native_probe returned.
bool open(nanobind::handle probe);

// The dispatch keys that this thread includes and excludes. Autocast, modes and transforms all change them.
using ThreadKeys = std::array<uint64_t, 2>;
const ThreadKeys& thread_keys();
// Whether a mode, a transform or a tracer is active on this thread.
bool is_watched();
// Whether a profiler, or anything else, wants to hear of operators.
bool is_profiled();

// Whether the tensor is dense, on the CPU or CUDA, and neither a subclass with dispatch nor a lazy view.
bool is_plain(Handle tensor);
bool requires_grad(Handle tensor);
bool has_tangent(Handle tensor);
// It ignores an inference tensor, which has no version.
void bump_version(Handle tensor);

// These need the GIL. The handle is borrowed from the object, which must be a torch.Tensor.
Handle handle_of(PyObject* tensor);
PyObject* object_of(Handle tensor);  // a new reference, or null with an exception set

}  // namespace dlop::torch_private

#include <nanobind/ndarray.h>

#include <algorithm>
#include <new>

#include "operand.h"

namespace dlop::python {
namespace {

// JAX copies memory that is less aligned than this.
constexpr std::align_val_t kAlignment{64};

// Takes the tensor out of a producer's capsule. Its deleter runs when `owner` goes.
template <typename Managed>
const Managed& consume(nb::handle capsule, const char* name, const char* used_name, nb::object& owner) {
  auto* managed = static_cast<Managed*>(PyCapsule_GetPointer(capsule.ptr(), name));
  owner = nb::capsule(managed, [](void* pointer) noexcept {
    auto* self = static_cast<Managed*>(pointer);
    if (self->deleter != nullptr) self->deleter(self);
  });
  PyCapsule_SetName(capsule.ptr(), used_name);
  return *managed;
}

// An object with `__dlpack__` over the dense memory that `owner` keeps.
nb::object exporter(const DLTensor& tensor, nb::handle owner, bool read_only) {
  std::array<size_t, DLOP_MAX_RANK> shape{};
  std::copy_n(tensor.shape, tensor.ndim, shape.begin());
  const auto make = [&]<typename... Traits>() -> nb::object {
    return nb::ndarray<nb::array_api, Traits...>(tensor.data, tensor.ndim, shape.data(), owner, nullptr,
                                                 {tensor.dtype.code, tensor.dtype.bits, tensor.dtype.lanes},
                                                 tensor.device.device_type, tensor.device.device_id)
        .cast(nb::rv_policy::reference);
  };
  return read_only ? make.operator()<nb::ro>() : make.operator()<>();
}

// Some versions of CuPy divide a negative stride by an unsigned element size. Valid strides stay as they are.
void mend_negative_strides(const DLTensor& tensor) {
  const int64_t size = tensor.dtype.bits / 8;
  if (tensor.strides == nullptr || size == 0) return;
  for (int i = 0; i < tensor.ndim; ++i) {
    tensor.strides[i] = static_cast<int64_t>(static_cast<uint64_t>(tensor.strides[i]) * size) / size;
  }
}

class DlpackKind final : public ArrayKind {
 public:
  void view(Operand& operand, Access access) override {
    const nb::object capsule = imported("dlop._core.arrays", "export")(operand.array);
    uint64_t flags = 0;
    if (PyCapsule_IsValid(capsule.ptr(), "dltensor_versioned") != 0) {
      const auto& managed = consume<DLManagedTensorVersioned>(capsule, "dltensor_versioned",
                                                              "used_dltensor_versioned", operand.owner);
      if (managed.version.major != DLPACK_MAJOR_VERSION) {
        refuse("must follow DLPack %d; got version %u", DLPACK_MAJOR_VERSION, managed.version.major);
      }
      flags = managed.flags;
      operand.describe(managed.dl_tensor);
    } else if (PyCapsule_IsValid(capsule.ptr(), "dltensor") != 0) {
      operand.describe(
          consume<DLManagedTensor>(capsule, "dltensor", "used_dltensor", operand.owner).dl_tensor);
    } else {
      refuse("must give an unused DLPack capsule from __dlpack__; got %R", capsule.ptr());
    }

    if (operand.tensor.dl.device.device_type != kDLCPU) mend_negative_strides(operand.tensor.dl);
    if ((flags & DLPACK_FLAG_BITMASK_READ_ONLY) != 0) operand.tensor.flags = DLOP_TENSOR_READ_ONLY;
    if (access == Access::kRead) return;
    if ((flags & DLPACK_FLAG_BITMASK_IS_COPIED) != 0) {
      refuse("is written by the op, but its __dlpack__ gave a copy");
    }
    imported("dlop._core.arrays", "require_mutable")(operand.array);
  }

  nb::object allocate(DLTensor& tensor, nb::handle like) override {
    if (tensor.device.device_type != kDLCPU) {
      Operand made;
      made.array =
          imported("dlop._core.devices", "empty")(like, shape_tuple(tensor), dlop_dtype_name(tensor.dtype));
      view(made, Access::kRead);
      tensor.data = made.tensor.dl.data;
      tensor.byte_offset = made.tensor.dl.byte_offset;
      return made.array;
    }
    tensor.data = operator new(size_in_bytes(tensor), kAlignment, std::nothrow);
    if (tensor.data == nullptr) checked(PyErr_NoMemory());
    const nb::capsule owner(tensor.data, [](void* data) noexcept { operator delete(data, kAlignment); });
    return exporter(tensor, owner, false);
  }

  bool lends_workspace(nb::handle like) override {
    return nb::cast<bool>(imported("dlop._core.devices", "lends_workspace")(like));
  }

  Queue queue(DLDevice /*device*/, nb::handle array) override {
    const nb::object stream = imported("dlop._core.devices", "current_stream")(array);
    if (stream.is_none()) return {.ordered = false};
    return {PyLong_AsVoidPtr(stream.attr("ptr").ptr())};
  }

  nb::object alias(const Operand& base, const DLTensor& tensor) override {
    return exporter(tensor, nb::make_tuple(base.owner, base.array),
                    (base.tensor.flags & DLOP_TENSOR_READ_ONLY) != 0);
  }

  nb::object publish(nb::object array, nb::handle like) override {
    return imported("dlop._core.arrays", "import_like")(array, like);
  }
};

DlpackKind kind;

}  // namespace

ArrayKind& dlpack_kind() { return kind; }

}  // namespace dlop::python

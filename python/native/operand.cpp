#include "operand.h"

namespace dlop::python {
namespace {

bool is_constant(nb::handle object) {
  static auto* const type = reinterpret_cast<PyTypeObject*>(nb::type<Constant>().ptr());
  return PyObject_TypeCheck(object.ptr(), type) != 0;
}

void view_constant(Operand& operand, Access access) {
  if (access == Access::kWrite) refuse("is written by the op, so it cannot be a dlop.Constant");
  if (!nb::inst_ready(operand.array)) refuse("is a dlop.Constant whose __init__ has not run");
  operand.owner = std::move(operand.array);
  operand.constant = nb::inst_ptr<Constant>(operand.owner);
  const Operand& held = operand.constant->operand;
  operand.tensor = held.tensor;
  operand.kind = held.kind;
  operand.array = held.array;
}

// Null if `object` is no dense array.
ArrayKind* kind_of(nb::handle object) {
  if (ArrayKind* kind = torch_kind_of(object)) return kind;
  if (is_numpy_array_or_scalar(object)) return &numpy_kind();
  if (nb::hasattr(object, "__dlpack__")) return &dlpack_kind();
  return nullptr;
}

}  // namespace

void Operand::view(nb::handle object, Access access) {
  array = nb::borrow(object);
  tensor.format = DLOP_FORMAT_DENSE;
  tensor.flags = 0;
  if (is_plain_numpy_array(object)) {
    kind = &numpy_kind();
  } else if (is_constant(object)) {
    return view_constant(*this, access);
  } else if (kind = kind_of(object); kind == nullptr) {
    return view_sparse(access);
  }
  kind->view(*this, access);
}

void Operand::view_sparse(Access access) {
  const nb::object split = imported("dlop._core.sparse", "split")(array);
  const nb::object sizes = split[0];
  const nb::object arrays = split[1];
  parts = std::make_unique<std::array<Operand, 3>>();
  const size_t count = nb::len(arrays);
  for (size_t i = 0; i < count; ++i) {
    Operand& part = (*parts)[i];
    part.view(arrays[i], i == 0 ? access : Access::kRead);
    tracked = tracked || part.tracked;
    if (part.is_sparse() || part.constant != nullptr) refuse("must have plain dense arrays as its parts");
  }
  if (tracked) return;

  const Operand& elements = (*parts)[0];
  kind = elements.kind;
  tensor.dl = {.device = elements.tensor.dl.device, .dtype = elements.tensor.dl.dtype};
  set_rank(static_cast<int>(nb::len(sizes)));
  for (int i = 0; i < tensor.dl.ndim; ++i) shape[i] = nb::cast<int64_t>(sizes[i]);
  tensor.dl.strides = nullptr;
  tensor.format = count == 3 ? DLOP_FORMAT_CSR : DLOP_FORMAT_ROW_SPARSE;
  tensor.flags = elements.tensor.flags;
  tensor.values = &elements.tensor.dl;
  tensor.indices = &(*parts)[1].tensor.dl;
  tensor.indptr = count == 3 ? &(*parts)[2].tensor.dl : nullptr;
}

void Operand::clear() {
  array.reset();
  owner.reset();
  constant = nullptr;
  tracked = scalar = false;
  if (is_sparse() || parts != nullptr) {
    parts.reset();
    tensor = {.struct_size = sizeof(DlopTensor)};
  }
}

void Operand::set_rank(int rank) {
  if (rank < 0 || rank > DLOP_MAX_RANK)
    refuse("must have at most %d dimensions; got %d", DLOP_MAX_RANK, rank);
  tensor.dl.ndim = rank;
  tensor.dl.shape = shape.data();
  tensor.dl.strides = strides.data();
}

void Operand::describe(const DLTensor& from) {
  tensor.dl = from;
  set_rank(from.ndim);
  if (from.ndim > 0 && from.shape == nullptr) refuse("has %d dimensions but no shape", from.ndim);
  for (int i = 0; i < from.ndim; ++i) {
    shape[i] = from.shape[i];
    if (from.strides != nullptr) strides[i] = from.strides[i];
  }
  if (from.strides == nullptr) tensor.dl.strides = nullptr;
  // Pinned memory is the CPU's, and producers disagree on the CPU's number.
  if (from.device.device_type == kDLCPU || from.device.device_type == kDLCUDAHost) {
    tensor.dl.device = {kDLCPU, 0};
  }
}

const Operand& Operand::values() const {
  const Operand& whole = constant != nullptr ? constant->operand : *this;
  return whole.is_sparse() ? (*whole.parts)[0] : whole;
}

Constant::Constant(nb::handle array) {
  static uint64_t last_identity = 0;
  try {
    operand.view(array, Access::kRead);
    if (operand.tracked) refuse("tracks derivatives, which a Constant would lose; pass tensor.detach()");
  } catch (const nb::python_error& error) {
    blame(error, "Constant", "array");
  }
  DlopTensor& tensor = operand.tensor;
  if (operand.is_sparse()) {
    const DLDevice device = tensor.dl.device;
    void* stream =
        device.device_type == kDLCPU ? nullptr : operand.kind->queue(device, operand.values().array).stream;
    PyThreadState* thread = PyEval_SaveThread();
    DlopError* error = dlop_validate_sparse(context(), &tensor, stream);
    take_gil(thread);
    check(error);
  }
  tensor.flags |= DLOP_TENSOR_READ_ONLY | DLOP_TENSOR_VOUCHED;
  tensor.identity = ++last_identity;
}

int64_t size_in_bytes(const DLTensor& tensor) {
  uint64_t bytes = tensor.dtype.bits / 8;
  for (int i = 0; i < tensor.ndim; ++i) bytes *= tensor.shape[i];
  return static_cast<int64_t>(bytes);
}

nb::object shape_tuple(const DLTensor& tensor) {
  nb::list sizes;
  for (int i = 0; i < tensor.ndim; ++i) sizes.append(tensor.shape[i]);
  return nb::tuple(sizes);
}

}  // namespace dlop::python

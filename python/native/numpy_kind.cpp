#include "operand.h"

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#include <numpy/arrayobject.h>

#include <bit>
#include <vector>

namespace dlop::python {
namespace {

constexpr auto kBuiltIn = [] {
  std::array<DLDataType, NPY_NTYPES_LEGACY> dtypes{};
  dtypes[NPY_BOOL] = {kDLBool, 8, 1};
  dtypes[NPY_INT8] = {kDLInt, 8, 1};
  dtypes[NPY_INT16] = {kDLInt, 16, 1};
  dtypes[NPY_INT32] = {kDLInt, 32, 1};
  dtypes[NPY_INT64] = dtypes[NPY_LONGLONG] = {kDLInt, 64, 1};
  dtypes[NPY_UINT8] = {kDLUInt, 8, 1};
  dtypes[NPY_UINT16] = {kDLUInt, 16, 1};
  dtypes[NPY_UINT32] = {kDLUInt, 32, 1};
  dtypes[NPY_UINT64] = dtypes[NPY_ULONGLONG] = {kDLUInt, 64, 1};
  dtypes[NPY_HALF] = {kDLFloat, 16, 1};
  dtypes[NPY_FLOAT] = {kDLFloat, 32, 1};
  dtypes[NPY_DOUBLE] = {kDLFloat, 64, 1};
  dtypes[NPY_CFLOAT] = {kDLComplex, 64, 1};
  dtypes[NPY_CDOUBLE] = {kDLComplex, 128, 1};
  return dtypes;
}();

PyArrayObject* as_array(nb::handle object) { return reinterpret_cast<PyArrayObject*>(object.ptr()); }
PyArray_Descr* as_descr(nb::handle object) { return reinterpret_cast<PyArray_Descr*>(object.ptr()); }

class NumpyKind final : public ArrayKind {
 public:
  void view(Operand& operand, Access access) override {
    if (!is_plain_numpy_array(operand.array)) admit(operand, access);
    PyArrayObject* array = as_array(operand.array);
    DLTensor& dl = operand.tensor.dl;
    dl.dtype = dtype_of(PyArray_DESCR(array));
    dl.data = PyArray_DATA(array);
    dl.device = {kDLCPU, 0};
    dl.byte_offset = 0;
    operand.set_rank(PyArray_NDIM(array));

    const unsigned item_bytes = dl.dtype.bits / 8;
    const int shift = std::countr_zero(item_bytes);
    npy_intp stride_bits = 0;
    for (int i = 0; i < dl.ndim; ++i) {
      operand.shape[i] = PyArray_DIM(array, i);
      operand.strides[i] = PyArray_STRIDE(array, i) >> shift;
      if (operand.shape[i] > 1) stride_bits |= PyArray_STRIDE(array, i);
    }
    if ((stride_bits & (item_bytes - 1)) != 0 || !PyArray_ISALIGNED(array) || PyArray_ISBYTESWAPPED(array)) {
      return view_copy(operand, access);
    }
    if (!PyArray_ISWRITEABLE(array)) operand.tensor.flags = DLOP_TENSOR_READ_ONLY;
  }

  nb::object allocate(DLTensor& tensor, nb::handle /*like*/) override {
    nb::object array = make(tensor, nullptr, 0);
    tensor.data = PyArray_DATA(as_array(array));
    return array;
  }

  bool takes_strides() const override { return true; }

  nb::object alias(const Operand& base, const DLTensor& tensor) override {
    PyArrayObject* viewed = as_array(base.array);
    nb::object array = make(tensor, PyArray_DATA(viewed), PyArray_FLAGS(viewed) & NPY_ARRAY_WRITEABLE);
    if (PyArray_SetBaseObject(as_array(array), base.array.inc_ref().ptr()) != 0) throw nb::python_error();
    return array;
  }

 private:
  // A dtype that has been met. The entry owns a reference to `descr` for ever.
  struct Known {
    DLDataType dtype;
    PyArray_Descr* descr;
  };

  [[gnu::cold]] static void admit(Operand& operand, Access access) {
    operand.scalar = !PyArray_Check(operand.array.ptr());
    if (operand.scalar && access == Access::kWrite) {
      refuse("is written by the op, so it must be an array; got a NumPy scalar");
    }
    operand.array = imported("dlop._core.arrays", "admit_numpy")(operand.array);
  }

  [[gnu::cold]] void view_copy(Operand& operand, Access access) {
    if (access == Access::kWrite) {
      refuse(
          "is written by the op, so it must be aligned, in native byte order, with strides of whole "
          "elements");
    }
    operand.array = imported("dlop._core.arrays", "private_copy")(operand.array);
    view(operand, access);
  }

  DLDataType dtype_of(PyArray_Descr* descr) {
    const auto number = static_cast<size_t>(descr->type_num);
    if (number < kBuiltIn.size() && kBuiltIn[number].bits != 0) return kBuiltIn[number];
    for (const Known& known : known_) {
      if (known.descr->typeobj == descr->typeobj) return known.dtype;
    }
    const nb::str name(
        imported("dlop._core.dtypes", "name_of")(nb::handle(reinterpret_cast<PyObject*>(descr))));
    const DLDataType dtype = dlop_dtype_from_name(name.c_str());
    descr_of(dtype);
    return dtype;
  }

  PyArray_Descr* descr_of(DLDataType dtype) {
    for (const Known& known : known_) {
      if (known.dtype.code == dtype.code && known.dtype.bits == dtype.bits) return known.descr;
    }
    nb::object descr = imported("dlop._core.dtypes", "to_numpy")(dlop_dtype_name(dtype));
    known_.push_back({dtype, as_descr(descr.release())});
    return known_.back().descr;
  }

  nb::object make(const DLTensor& tensor, void* data, int flags) {
    if (tensor.device.device_type != kDLCPU) refuse("cannot be a NumPy array, since it is not on the CPU");
    PyArray_Descr* descr = descr_of(tensor.dtype);
    Py_INCREF(reinterpret_cast<PyObject*>(descr));
    std::array<npy_intp, DLOP_MAX_RANK> strides;
    const bool strided = tensor.ndim > 1 && tensor.strides != nullptr && size_in_bytes(tensor) > 0;
    for (int i = 0; strided && i < tensor.ndim; ++i) strides[i] = tensor.strides[i] * (tensor.dtype.bits / 8);
    return checked(PyArray_NewFromDescr(&PyArray_Type, descr, tensor.ndim, tensor.shape,
                                        strided ? strides.data() : nullptr, data, flags, nullptr));
  }

  std::vector<Known> known_;
};

NumpyKind kind;

}  // namespace

void import_numpy() {
  if (PyArray_ImportNumPyAPI() != 0) throw nb::python_error();
}

ArrayKind& numpy_kind() { return kind; }

bool is_plain_numpy_array(nb::handle object) { return PyArray_CheckExact(object.ptr()); }

bool is_numpy_array_or_scalar(nb::handle object) {
  return PyArray_Check(object.ptr()) || PyArray_IsScalar(object.ptr(), Generic);
}

}  // namespace dlop::python

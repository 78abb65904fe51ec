#include <algorithm>

#include "operand.h"
#include "torch_runtime.h"

namespace dlop::python {
namespace {

class TorchKind final : public ArrayKind {
 public:
  bool owns(nb::handle object) {
    if (tensor_type_ == nullptr && !find_torch()) return false;
    return PyObject_TypeCheck(object.ptr(), tensor_type_) != 0;
  }

  // The borrowed view accepts many tensors whose memory does not hold their values, so check each kind.
  void view(Operand& operand, Access access) override {
    if (runtime_ == nullptr) runtime_ = &TorchRuntime::get();
    const nb::handle tensor = operand.array;
    operand.tracked = runtime_->is_tracked(tensor);
    if (operand.tracked) return;
    if (!runtime_->is_strided(tensor)) return operand.view_sparse(access);

    const DLTensor dl = borrow(tensor);
    operand.describe(dl);
    const bool empty = std::find(dl.shape, dl.shape + dl.ndim, 0) != dl.shape + dl.ndim;
    if (!empty && !runtime_->has_memory(tensor, dl)) {
      refuse("must have memory for its elements; got a fake, functionalised, wrapped or freed tensor");
    }
    if (!runtime_->is_lazy(tensor, dl.dtype.code == kDLComplex)) return;
    if (access == Access::kWrite) {
      refuse("is written by the op, so it cannot be a negated or conjugated view");
    }
    operand.array = tensor.attr("resolve_conj")().attr("resolve_neg")();
    view(operand, access);
  }

  nb::object allocate(DLTensor& tensor, nb::handle /*like*/) override {
    nb::object made = runtime_->empty(tensor);
    tensor.data = borrow(made).data;
    if (tensor.data == nullptr && size_in_bytes(tensor) > 0) refuse("cannot be made while tensors are fake");
    return made;
  }

  bool takes_strides() const override { return true; }

  nb::object alias(const Operand& base, const DLTensor& tensor) override {
    return runtime_->python("alias")(base.array, shape_tuple(tensor), dlop_dtype_name(tensor.dtype));
  }

  Queue queue(DLDevice device, nb::handle /*array*/) override {
    void* current = nullptr;
    if (runtime_->exchange().current_work_stream(device.device_type, device.device_id, &current) != 0) {
      throw nb::python_error();
    }
    return {current};
  }

  void mark_written(nb::handle array) override { runtime_->bump_version(array); }

 private:
  [[gnu::cold]] bool find_torch() {
    PyObject* torch = PyDict_GetItemString(PyImport_GetModuleDict(), "torch");
    if (torch == nullptr) return false;
    nb::object type = nb::getattr(torch, "Tensor", nb::none());
    if (!type.is_type()) return false;
    tensor_type_ = reinterpret_cast<PyTypeObject*>(type.release().ptr());
    return true;
  }

  DLTensor borrow(nb::handle tensor) const {
    DLTensor dl;
    if (runtime_->exchange().dltensor_from_py_object_no_sync(tensor.ptr(), &dl) != 0)
      throw nb::python_error();
    return dl;
  }

  // It is never freed: the interpreter is gone by the time that static objects are destroyed.
  PyTypeObject* tensor_type_ = nullptr;
  TorchRuntime* runtime_ = nullptr;
};

TorchKind kind;

}  // namespace

ArrayKind* torch_kind_of(nb::handle object) { return kind.owns(object) ? &kind : nullptr; }

ArrayKind& torch_kind() { return kind; }

}  // namespace dlop::python

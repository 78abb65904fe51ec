#include "autograd.h"

#include <algorithm>

#include "native/attribute_object.h"

namespace dlop::torch {
namespace {

// Owned arguments for a vectorcall.
class Arguments {
 public:
  Arguments() { objects_.reserve(8); }

  void add(nb::object object) { objects_.push_back(std::move(object)); }

  // With `spread`, a list's tensors are arguments of their own.
  void add(const Call& call, bool spread) {
    const DlopOp& op = call.op();
    const rules::Places places(rules::inputs_of(op), call.inputs().size());
    for (int i = 0; i < op.num_inputs; ++i) {
      const bool gather = !spread && rules::has(*op.inputs[i], DLOP_PARAM_VARIADIC);
      if (gather) add(nb::list());
      for (const int at : places.of(i)) {
        nb::object tensor = to_python(call.inputs()[at].handle());
        gather ? nb::borrow<nb::list>(objects_.back()).append(tensor) : add(std::move(tensor));
      }
    }
    for (const DlopAttr& attr : call.attributes())
      add(attr.type == DLOP_ATTR_DTYPE ? to_python(attr.as.dtype) : python::to_object(attr));
    if (op.draws > 0) {
      add(to_python(call.key()));
      add(nb::int_(static_cast<int64_t>(call.first())));
    }
    if (call.takes_unwanted()) add(nb::int_(static_cast<int64_t>(call.unwanted())));
  }

  nb::object pass_to(nb::handle function) const {
    static_assert(sizeof(nb::object) == sizeof(PyObject*));
    const auto* items = reinterpret_cast<PyObject* const*>(objects_.data());
    PyObject* result = PyObject_Vectorcall(function.ptr(), items, objects_.size(), nullptr);
    if (result == nullptr) throw nb::python_error();
    return nb::steal(result);
  }

 private:
  std::vector<nb::object> objects_;
};

void add_outputs(std::vector<Tensor>& outputs, nb::handle result) {
  if (!PyTuple_Check(result.ptr()) && !PyList_Check(result.ptr()))
    return outputs.push_back(from_python(result));
  for (const nb::handle item : result) add_outputs(outputs, item);
}

void record(Call& call, nb::handle recorder) {
  std::vector<Tensor>& outputs = call.outputs();
  const auto count = std::ssize(outputs);
  const nb::object made = nb::steal(PyTuple_New(count));
  if (!made.is_valid()) throw nb::python_error();
  for (Py_ssize_t i = 0; i < count; ++i)
    NB_TUPLE_SET_ITEM(made.ptr(), i, to_python(outputs[i].get()).release().ptr());
  Arguments arguments;
  arguments.add(made);
  arguments.add(call, /*spread=*/true);
  const nb::object recorded = arguments.pass_to(recorder);
  // Autograd gives a new tensor its history in place, so the handles are nearly always good as they are.
  for (Py_ssize_t i = 0; i < count; ++i) {
    PyObject* output = NB_TUPLE_GET_ITEM(recorded.ptr(), i);
    if (output != NB_TUPLE_GET_ITEM(made.ptr(), i)) outputs[i] = from_python(output);
  }
}

// A refused call writes nothing, but one that fails later may have.
void run_and_count_writes(Call& call) {
  const auto bump = [&] {
    const rules::Places places(rules::inputs_of(call.op()), call.inputs().size());
    for (int i = 0; i < call.op().num_inputs; ++i) {
      if (!rules::has(*call.op().inputs[i], DLOP_PARAM_MUT)) continue;
      for (const int at : places.of(i)) bump_version(call.inputs()[at].handle());
    }
  };
  try {
    call.run();
  } catch (const host::Error& error) {
    if (error.status() != DLOP_INVALID_ARGUMENT) bump();
    throw;
  }
  bump();
}

}  // namespace

void run_for(Key key, Call& call, const AutogradHooks& hooks) {
  if (key == Key::kBackend) return call.run();
  Need need = is_watched() ? Need::kPython : need_of(call.key());
  for (const Operand& input : call.inputs()) need = std::max(need, need_of(input.handle()));
  if (rules::any_has(rules::inputs_of(call.op()), DLOP_PARAM_MUT)) {
    if (need == Need::kNothing || (need == Need::kRecording && key == Key::kInplace))
      return run_and_count_writes(call);
    need = Need::kPython;
  }
  if (need != Need::kPython) call.run();
  if (need == Need::kNothing || (need == Need::kRecording && call.outputs().empty())) return;

  const nb::gil_scoped_acquire gil;
  if (need == Need::kRecording) return record(call, hooks.record);
  Arguments arguments;
  arguments.add(call, /*spread=*/false);
  add_outputs(call.outputs(),
              arguments.pass_to(key == Key::kInplace ? hooks.bump_versions : hooks.differentiate));
}

}  // namespace dlop::torch

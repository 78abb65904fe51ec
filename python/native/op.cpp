#include "op.h"

#include <structmember.h>

#include <algorithm>

#include "call.h"
#include "torch_routing.h"
#include "torch_runtime.h"

namespace dlop::python {
namespace {

constexpr const char* kHandleName = "DlopOp";
constexpr size_t kMaxKeywords = 64 + 64 + 2;

using Values = std::array<PyObject*, kMaxKeywords>;

// Sorts Python's arguments into the op's inputs and attributes, followed by `key` and `out`.
class Keywords {
 public:
  explicit Keywords(const DlopOp& op) : op_(op) {
    for (int i = 0; i < op.num_inputs; ++i) add(op.inputs[i]->name);
    for (int i = 0; i < op.num_attrs; ++i) add(op.attrs[i]->name);
    add("key");
    add("out");
  }

  size_t key() const { return names_.size() - 2; }
  size_t out() const { return names_.size() - 1; }

  // Takes the first `count` of `positional`, and the keywords whose values start at `named`.
  void sort(PyObject* const* positional, size_t count, PyObject* const* named, PyObject* names,
            Values& values) const {
    if (count > key()) {
      refuse("%s: takes at most %zu positional arguments; got %zu. Its signature is %s", op_.name, key(),
             count, op_.signature);
    }
    for (size_t i = 0; i < names_.size(); ++i) values[i] = i < count ? positional[i] : nullptr;
    for (Py_ssize_t i = 0; names != nullptr && i < NB_TUPLE_GET_SIZE(names); ++i) {
      PyObject* name = NB_TUPLE_GET_ITEM(names, i);
      const size_t place = find(name);
      if (values[place] != nullptr) refuse("%s: '%U' is given twice", op_.name, name);
      values[place] = named[i];
    }
  }

 private:
  void add(const char* name) { names_.push_back(checked(PyUnicode_InternFromString(name))); }

  size_t find(PyObject* name) const {
    size_t place = names_.size();
    while (place > 0 && names_[place - 1].ptr() != name) --place;
    if (place == 0) {
      place = names_.size();
      while (place > 0 && PyUnicode_Compare(names_[place - 1].ptr(), name) != 0) --place;
    }
    if (place == 0 || (place - 1 == key() && op_.draws == 0)) {
      refuse("%s: has no argument '%U'. Its signature is %s", op_.name, name, op_.signature);
    }
    return place - 1;
  }

  const DlopOp& op_;
  std::vector<nb::object> names_;
};

struct OpState {
  const DlopOp& op;
  Keywords keywords;
  BoundCallPool pool;
  TorchRoute route;
};

struct OpObject {
  PyObject base;
  vectorcallfunc vectorcall;
  OpState* state;
};

OpState& state_of(PyObject* self) { return *reinterpret_cast<OpObject*>(self)->state; }

template <typename Body>
PyObject* guarded(Body body) {
  try {
    return body().release().ptr();
  } catch (nb::python_error& error) {
    error.restore();
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(imported("dlop._core.errors", "Error").ptr(), error.what());
  }
  return nullptr;
}

PyObject* call_op(PyObject* self, PyObject* const* args, size_t flagged_count, PyObject* names) {
  return guarded([&] {
    OpState& state = state_of(self);
    const size_t count = PyVectorcall_NARGS(flagged_count);
    Values values;
    state.keywords.sort(args, count, args + count, names, values);
    if (torch_must_see(state.op, values.data())) return TorchRoute::call(self, args, count, names);
    PyObject* key = values[state.keywords.key()];
    PyObject* out = values[state.keywords.out()];
    Call call(state.op, state.pool);
    call.read_arguments(values.data());
    call.read_out(out);
    // The bridge keeps an op's state for a frozen tensor. A view has no kernel, and must not become a copy.
    if (call.tracked() != nullptr ||
        (call.reads_frozen() && !rules::any_has(rules::outputs_of(state.op), DLOP_PARAM_VIEWS))) {
      if (key != nullptr || out != nullptr || !call.has_required_inputs())
        return TorchRoute::call(self, args, count, names);
      return state.route.call_unwatched(self, args, count, names);
    }
    if (state.op.draws > 0 && (key == nullptr || key == Py_None) && call.has_kind(torch_kind())) {
      // On a device the operator draws the key, which then stays there.
      if (call.is_on_device()) return TorchRoute::call(self, args, count, names);
      const nb::object words = TorchRuntime::get().python("next_key")();
      call.set_key({nb::cast<uint64_t>(words[0]), nb::cast<uint64_t>(words[1]) / 4 * 4});
    }
    call.read_key(key);
    if (TorchRuntime::is_profiling()) [[unlikely]]
      return TorchRuntime::get().python("profiled")(nb::handle(self),
                                                    nb::cpp_function([&] { return call.forward(); }));
    return call.forward();
  });
}

PyObject* call_vjp(PyObject* self, PyObject* const* args, Py_ssize_t count, PyObject* names) {
  return guarded([&] {
    OpState& state = state_of(self);
    const DlopOp& op = state.op;
    const int num_grads = count_output_grads(op);
    const auto refuse_count = [&] {
      refuse(
          "%s: vjp takes up to %d inputs and then %d gradients, with attributes by name; got %zd arguments",
          op.name, op.num_inputs, num_grads, count);
    };
    if (count < num_grads || count > op.num_inputs + num_grads) refuse_count();
    Values values;
    state.keywords.sort(args, count - num_grads, args + count, names, values);
    if (values[state.keywords.out()] != nullptr) refuse("%s: vjp takes no 'out'", op.name);
    Call call(op, state.pool);
    call.read_arguments(values.data(), /*writes=*/false);
    // If a gradient was forgotten, the last input has been taken for it.
    if (count < op.num_inputs + num_grads && !call.has_required_inputs()) refuse_count();
    call.read_output_grads(args + count - num_grads);
    if (call.tracked() != nullptr) {
      refuse("%s: vjp cannot record derivatives through '%s'; detach it, or use torch.no_grad()", op.name,
             call.tracked());
    }
    call.read_key(values[state.keywords.key()]);
    return call.backward();
  });
}

PyObject* call_for_results(PyObject* self, PyObject* const* args, Py_ssize_t count, PyObject* names) {
  return guarded([&] {
    OpState& state = state_of(self);
    Values values;
    state.keywords.sort(args, count, args + count, names, values);
    Call call(state.op, state.pool);
    call.read_arguments(values.data(), /*writes=*/false);
    if (call.tracked() != nullptr) {
      refuse("%s: jvp cannot record derivatives through '%s'; detach it, or use torch.no_grad()",
             state.op.name, call.tracked());
    }
    call.read_key(values[state.keywords.key()]);
    return call.results();
  });
}

PyObject* new_op(PyTypeObject* type, PyObject* args, PyObject* /*keywords*/) {
  return guarded([&] {
    const DlopOp& op = from_handle(nb::handle(args)[0]);
    nb::object self = checked(PyType_GenericAlloc(type, 0));
    auto* object = reinterpret_cast<OpObject*>(self.ptr());
    object->vectorcall = call_op;
    object->state = new OpState{op, Keywords(op), {}};
    return self;
  });
}

void delete_op(PyObject* self) {
  PyTypeObject* type = Py_TYPE(self);
  delete reinterpret_cast<OpObject*>(self)->state;
  reinterpret_cast<freefunc>(PyType_GetSlot(type, Py_tp_free))(self);
  Py_DECREF(type);
}

constexpr const char* kVjpDoc =
    "vjp($self, /, *inputs_then_output_grads, **attributes)\n--\n\n"
    "The gradient of the op's input, or a tuple with one for each input if it has several.\n\n"
    "Pass the inputs, and then the gradient of each output, or None for zeros. If the backward takes the\n"
    "gradients of `mut` inputs, pass those last. This method modifies no input. An input that is\n"
    "absent or has no gradient gets None. A random op needs the `key` that its forward was given.";

}  // namespace

nb::object make_op_type() {
  static PyMemberDef members[] = {
      {"__vectorcalloffset__", T_PYSSIZET, offsetof(OpObject, vectorcall), READONLY}, {}};
  static PyMethodDef methods[] = {
      {"vjp", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(call_vjp)),
       METH_FASTCALL | METH_KEYWORDS, kVjpDoc},
      {"_results", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(call_for_results)),
       METH_FASTCALL | METH_KEYWORDS, nullptr},
      {}};
  PyType_Slot slots[] = {{Py_tp_new, reinterpret_cast<void*>(new_op)},
                         {Py_tp_dealloc, reinterpret_cast<void*>(delete_op)},
                         {Py_tp_call, reinterpret_cast<void*>(PyVectorcall_Call)},
                         {Py_tp_members, members},
                         {Py_tp_methods, methods},
                         {}};
  PyType_Spec spec{"dlop._native.Op", sizeof(OpObject), 0,
                   Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_VECTORCALL, slots};
  return checked(PyType_FromSpec(&spec));
}

nb::object called_natively(nb::handle op_class) {
  PyType_Slot slots[] = {{}};
  PyType_Spec spec{"dlop.library.Op", 0, 0,
                   Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_VECTORCALL, slots};
  nb::object subclass = checked(PyType_FromSpecWithBases(&spec, op_class.ptr()));
  subclass.attr("__doc__") = op_class.attr("__doc__");
  return subclass;
}

nb::capsule to_handle(const DlopOp& op) { return nb::capsule(&op, kHandleName); }

const DlopOp& from_handle(nb::handle handle) {
  const void* op = PyCapsule_GetPointer(handle.ptr(), kHandleName);
  if (op == nullptr) throw nb::python_error();
  return *static_cast<const DlopOp*>(op);
}

}  // namespace dlop::python

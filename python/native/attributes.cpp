#include "attributes.h"

#include <bit>
#include <cstring>

#include "array_kind.h"
#include "attribute_object.h"
#include "torch_runtime.h"

namespace dlop::python {
namespace {

// A subclass of str may have another, which could fail.
const auto kHashOfStr = reinterpret_cast<hashfunc>(PyType_GetSlot(&PyUnicode_Type, Py_tp_hash));

[[noreturn]] void mismatch(const char* expected, nb::handle value) {
  refuse("must be %s; got %U", expected, name_of_type(value).ptr());
}

// An array of rank 0 stands for its number. PyTorch's tensors follow the rule of the op's operator.
nb::object unwrapped(nb::handle value, const char* kind) {
  if (torch_kind_of(value) != nullptr) return TorchRuntime::get().python("number_in")(value, kind);
  const bool scalar = nb::hasattr(value, "item") && nb::getattr(value, "ndim", nb::none()).equal(nb::int_(0));
  return scalar ? value.attr("item")() : nb::borrow(value);
}

bool is_int(nb::handle value) { return PyLong_Check(value.ptr()) && !PyBool_Check(value.ptr()); }

int64_t to_int(nb::handle value) {
  const nb::object number = is_int(value) ? nb::borrow(value) : unwrapped(value, "int");
  if (!is_int(number)) mismatch("an int", value);
  int overflow = 0;
  const int64_t result = PyLong_AsLongLongAndOverflow(number.ptr(), &overflow);
  if (overflow != 0) refuse("must fit in 64 bits");
  return result;
}

double to_float(nb::handle value) {
  if (PyFloat_Check(value.ptr())) return PyFloat_AsDouble(value.ptr());
  const nb::object number = is_int(value) ? nb::borrow(value) : unwrapped(value, "float");
  if (!is_int(number) && !PyFloat_Check(number.ptr())) mismatch("a float", value);
  return PyFloat_AsDouble(checked(PyNumber_Float(number.ptr())).ptr());
}

int64_t to_bool(nb::handle value) {
  const nb::object flag = PyBool_Check(value.ptr()) ? nb::borrow(value) : unwrapped(value, "bool");
  if (!PyBool_Check(flag.ptr())) mismatch("a bool", value);
  return flag.ptr() == Py_True ? 1 : 0;
}

// The text lasts as long as `value`.
const char* to_string(nb::handle value) {
  if (!PyUnicode_Check(value.ptr())) mismatch("a str", value);
  Py_ssize_t size = 0;
  const char* text = PyUnicode_AsUTF8AndSize(value.ptr(), &size);
  if (text == nullptr) throw nb::python_error();
  if (std::strlen(text) != static_cast<size_t>(size)) refuse("must not contain a null character");
  return text;
}

DLDataType to_dtype(nb::handle value) {
  if (PyUnicode_Check(value.ptr())) {
    if (const DLDataType dtype = dlop_dtype_from_name(to_string(value)); dtype.bits != 0) return dtype;
  }
  // A framework has few dtype objects, and asking Python about one costs as much as a whole call.
  static const nb::handle kNames = nb::dict().release();
  PyObject* known = PyDict_GetItem(kNames.ptr(), value.ptr());
  if (known != nullptr) return dlop_dtype_from_name(to_string(known));
  const nb::object name = imported("dlop._core.dtypes", "name_of")(value);
  if (nb::len(kNames) < 64 && !value.attr("__hash__").is_none()) kNames[value] = name;
  return dlop_dtype_from_name(to_string(name));
}

}  // namespace

void Attributes::read(const DlopOp& op, PyObject* const* values, uint64_t unknown) {
  for (int i = 0; i < op.num_attrs; ++i) {
    const DlopAttrParam& param = *op.attrs[i];
    try {
      if (values[i] == nullptr && param.default_value == nullptr) refuse("is required");
      const bool is_none =
          values[i] == Py_None && ((param.flags & DLOP_ATTR_PARAM_OPTIONAL) != 0 || (unknown >> i & 1) != 0);
      attrs_.push_back(is_none                ? DlopAttr{}
                       : values[i] != nullptr ? convert(param.type, values[i])
                                              : *param.default_value);
      attrs_.back().name = nullptr;
      fingerprint_ = mix(fingerprint_, values[i] != nullptr ? 1 : 2);
    } catch (const nb::python_error& error) {
      blame(error, op.name, param.name);
    }
  }
}

void Attributes::read(const DlopOp& op, const nb::dict& named, uint64_t unknown) {
  std::vector<PyObject*> values(op.num_attrs);
  for (int i = 0; i < op.num_attrs; ++i) values[i] = PyDict_GetItemString(named.ptr(), op.attrs[i]->name);
  read(op, values.data(), unknown);
}

void Attributes::clear() {
  fingerprint_ = 0;
  attrs_.clear();
  if (sequences_.empty()) return;
  sequences_.clear();
  ints_.clear();
  floats_.clear();
  strings_.clear();
}

DlopAttr Attributes::convert(DlopAttrType type, nb::handle value) {
  DlopAttr attr{.type = type};
  switch (type) {
    case DLOP_ATTR_INT:
      attr.as.i = to_int(value);
      break;
    case DLOP_ATTR_FLOAT:
      attr.as.f = to_float(value);
      break;
    case DLOP_ATTR_BOOL:
      attr.as.i = to_bool(value);
      break;
    case DLOP_ATTR_DTYPE:
      attr.as.dtype = to_dtype(value);
      break;
    case DLOP_ATTR_STRING:
      attr.as.string = to_string(value);
      fingerprint_ = mix(fingerprint_, kHashOfStr(value.ptr()));
      return attr;
    default:
      return convert_list(type, value);
  }
  fingerprint_ = mix(fingerprint_, std::bit_cast<uint64_t>(attr.as));
  return attr;
}

DlopAttr Attributes::convert_list(DlopAttrType type, nb::handle value) {
  constexpr Py_ssize_t kMaxItems = 1 << 20;
  PyObject* given = value.ptr();
  if (!PyList_Check(given) && !PyTuple_Check(given) && !PyRange_Check(given) &&
      !is_plain_numpy_array(value)) {
    mismatch("a list", value);
  }
  const size_t count = nb::len(value);
  if (count > kMaxItems) refuse("must have at most %zd items; got %zu", kMaxItems, count);
  const nb::handle items = sequences_.emplace_back(checked(PySequence_Tuple(given)));

  const auto gather = [&](auto& lists, auto field) {
    auto& list = lists.emplace_front();
    for (const nb::handle item : nb::borrow<nb::tuple>(items)) {
      try {
        list.push_back(convert(item_type(type), item).as.*field);
      } catch (const nb::python_error& error) {
        if (!error.matches(PyExc_Exception)) throw;
        refuse("item %zu %S", list.size(), error.value().ptr());
      }
    }
    return list.data();
  };
  DlopAttr attr{.type = type, .count = static_cast<int32_t>(nb::len(items))};
  using Value = decltype(attr.as);
  if (type == DLOP_ATTR_FLOATS) {
    attr.as.floats = gather(floats_, &Value::f);
  } else if (type == DLOP_ATTR_STRINGS) {
    attr.as.strings = gather(strings_, &Value::string);
  } else {
    attr.as.ints = gather(ints_, &Value::i);
  }
  return attr;
}

}  // namespace dlop::python

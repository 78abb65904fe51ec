// An attribute as a Python object, for both extensions.
#pragma once

#include <dlop/host.h>
#include <nanobind/nanobind.h>

namespace dlop::python {

namespace nb = nanobind;

// A plugin's text, with anything that is not UTF-8 replaced.
inline nb::object text(const char* utf8) {
  PyObject* made = PyUnicode_FromFormat("%s", utf8);
  if (made == nullptr) throw nb::python_error();
  return nb::steal(made);
}

inline DlopAttrType item_type(DlopAttrType list) { return list - DLOP_ATTR_INTS + DLOP_ATTR_INT; }

// A list becomes a tuple, and a dtype its name.
inline nb::object to_object(const DlopAttr& attr) {
  switch (attr.type) {
    case 0:
      return nb::none();
    case DLOP_ATTR_INT:
      return nb::int_(attr.as.i);
    case DLOP_ATTR_FLOAT:
      return nb::float_(attr.as.f);
    case DLOP_ATTR_BOOL:
      return nb::bool_(attr.as.i != 0);
    case DLOP_ATTR_STRING:
      return text(attr.as.string);
    case DLOP_ATTR_DTYPE:
      return nb::str(dlop_dtype_name(attr.as.dtype));
    default:
      break;
  }
  nb::list items;
  for (int i = 0; i < attr.count; ++i) {
    DlopAttr item{.type = item_type(attr.type)};
    if (attr.type == DLOP_ATTR_FLOATS) {
      item.as.f = attr.as.floats[i];
    } else if (attr.type == DLOP_ATTR_STRINGS) {
      item.as.string = attr.as.strings[i];
    } else {
      item.as.i = attr.as.ints[i];
    }
    items.append(to_object(item));
  }
  return nb::tuple(items);
}

}  // namespace dlop::python

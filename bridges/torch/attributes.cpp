#include "attributes.h"

namespace dlop::torch {

DlopAttr Attributes::unbox(DlopAttrType type, Boxed boxed, Value& value) {
  switch (type) {
    case DLOP_ATTR_INT:
      return host::attr(nullptr, static_cast<int64_t>(boxed));
    case DLOP_ATTR_FLOAT:
      return host::attr(nullptr, std::bit_cast<double>(boxed));
    case DLOP_ATTR_BOOL:
      return host::attr(nullptr, boxed != 0);
    case DLOP_ATTR_STRING:
      return host::attr(nullptr, value.strings.emplace_back(unbox_string(boxed)).c_str());
    case DLOP_ATTR_DTYPE:
      return host::attr(nullptr, shim.dtype_of(static_cast<int32_t>(boxed)));
    case DLOP_ATTR_FLOATS:
      unbox_list(boxed, [&](Boxed item) { value.floats.push_back(std::bit_cast<double>(item)); });
      return host::attr(nullptr, value.floats);
    case DLOP_ATTR_STRINGS:
      unbox_list(boxed, [&](Boxed item) { value.strings.push_back(unbox_string(item)); });
      for (const std::string& text : value.strings) value.texts.push_back(text.c_str());
      return host::attr(nullptr, value.texts);
    default: {
      unbox_list(boxed, [&](Boxed item) { value.ints.push_back(static_cast<int64_t>(item)); });
      DlopAttr ints_or_bools = host::attr(nullptr, value.ints);
      ints_or_bools.type = type;
      return ints_or_bools;
    }
  }
}

void Attributes::read(const DlopOp& op, const Boxed* stack) {
  attrs_.resize(op.num_attrs);
  values_.resize(op.num_attrs);
  for (int i = 0; i < op.num_attrs; ++i) {
    Value& value = values_[i];
    value.ints.clear();
    value.floats.clear();
    value.strings.clear();
    value.texts.clear();
    const bool optional = (op.attrs[i]->flags & DLOP_ATTR_PARAM_OPTIONAL) != 0;
    const std::optional<Boxed> boxed = optional ? unbox_optional(stack[i]) : stack[i];
    attrs_[i] = boxed ? unbox(op.attrs[i]->type, *boxed, value) : DlopAttr{};
  }
}

void Attributes::validate(const DlopOp& op) const {
  for (int i = 0; i < op.num_attrs; ++i) {
    const auto refuse = [&](const char* why) {
      fail(DLOP_INVALID_ARGUMENT, std::string(op.name) + ": '" + op.attrs[i]->name + "' " + why);
    };
    if (attrs_[i].type == DLOP_ATTR_DTYPE && attrs_[i].as.dtype.bits == 0)
      refuse("is a dtype that dlop lacks");
    for (const std::string& text : values_[i].strings) {
      if (text.find('\0') != std::string::npos) refuse("must not hold a zero character");
    }
  }
}

}  // namespace dlop::torch

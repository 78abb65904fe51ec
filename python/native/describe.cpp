#include "describe.h"

#include <functional>

#include "attribute_object.h"
#include "attributes.h"
#include "op.h"
#include "registry/signature.h"

namespace dlop::python {
namespace {

nb::dict describe_param(const DlopParam* param) {
  const auto has = [&](uint32_t flag) { return (param->flags & flag) != 0; };
  nb::dict entry;
  entry["name"] = param->name;
  entry["type"] = text(param->type);
  entry["format"] = impl::format_name(param->format);
  entry["dtypes"] = list_of(param->dtypes, param->num_dtypes, dlop_dtype_name);
  entry["optional"] = has(DLOP_PARAM_OPTIONAL);
  entry["variadic"] = has(DLOP_PARAM_VARIADIC);
  entry["may_be_empty"] = has(DLOP_PARAM_MAY_BE_EMPTY);
  entry["counted"] = has(DLOP_PARAM_COUNTED);
  entry["mut"] = has(DLOP_PARAM_MUT);
  entry["saved"] = has(DLOP_PARAM_SAVED);
  entry["batched"] = has(DLOP_PARAM_BATCHED);
  entry["summed"] = has(DLOP_PARAM_SUMMED);
  entry["data_dependent"] = has(DLOP_PARAM_DATA_DEPENDENT);
  nb::list wanted_for;
  for (uint64_t rest = param->wanted_for; rest != 0; rest &= rest - 1)
    wanted_for.append(std::countr_zero(rest));
  entry["wanted_for"] = wanted_for;
  entry["rank"] = param->rank;
  entry["type_variable"] = param->type_variable >= 0 ? nb::cast(param->type_variable) : nb::none();
  entry["reuses"] = has(DLOP_PARAM_REUSES) ? nb::cast(param->alias) : nb::none();
  entry["views"] = has(DLOP_PARAM_VIEWS) ? nb::cast(param->alias) : nb::none();
  return entry;
}

nb::dict describe_attribute(const DlopAttrParam* attr) {
  nb::dict entry;
  entry["name"] = attr->name;
  entry["type"] = impl::attr_type_name(attr->type);
  entry["required"] = attr->default_value == nullptr;
  entry["optional"] = (attr->flags & DLOP_ATTR_PARAM_OPTIONAL) != 0;
  entry["role"] = (attr->flags & DLOP_ATTR_PARAM_FIXED) != 0  ? "fixed"
                  : (attr->flags & DLOP_ATTR_PARAM_SIZE) != 0 ? "size"
                                                              : "free";
  entry["default"] = attr->default_value != nullptr ? to_object(*attr->default_value) : nb::none();
  return entry;
}

nb::tuple describe_wire(DlopWire wire) { return nb::make_tuple(role_name(wire.role), wire.index); }

nb::object device_name(int32_t type) {
  switch (type) {
    case DLOP_ANY_DEVICE:
      return nb::str("any");
    case kDLCPU:
      return nb::str("cpu");
    case kDLCUDA:
      return nb::str("cuda");
    default:
      return checked(PyUnicode_FromFormat("device_type_%d", type));
  }
}

}  // namespace

const char* role_name(DlopWireRole role) {
  static constexpr const char* kNames[] = {"input", "output", "grad", "tangent"};
  return kNames[role];
}

nb::dict describe(const DlopLibrary& library) {
  nb::dict entry;
  entry["address"] = reinterpret_cast<uintptr_t>(&library);
  entry["name"] = library.name;
  entry["path"] = checked(PyUnicode_DecodeFSDefault(library.path));
  entry["abi_needed"] = library.abi_needed;
  entry["ops"] = list_of(library.ops, library.num_ops, [](const DlopOp* op) { return to_handle(*op); });
  return entry;
}

nb::list describe(const DlopOp& op) {
  nb::list forms;
  for (const DlopOp* form = &op; form != nullptr; form = form->next_form) {
    nb::dict entry;
    entry["name"] = form->name;
    entry["signature"] = text(form->signature);
    entry["doc"] = text(form->doc);
    entry["inputs"] = list_of(form->inputs, form->num_inputs, describe_param);
    entry["attributes"] = list_of(form->attrs, form->num_attrs, describe_attribute);
    entry["outputs"] = list_of(form->outputs, form->num_outputs, describe_param);
    entry["devices"] = list_of(form->device_types, form->num_device_types, device_name);
    entry["draws"] = form->draws;
    entry["synchronizes"] = (form->flags & DLOP_OP_SYNCHRONIZES) != 0;
    entry["backward"] = form->backward != nullptr ? text(form->backward->name) : nb::none();
    entry["tangent"] = form->tangent != nullptr ? text(form->tangent->name) : nb::none();
    const DlopOp backward = form->backward != nullptr ? *form->backward : DlopOp{};
    entry["backward_inputs"] = list_of(form->backward_inputs, backward.num_inputs, describe_wire);
    entry["backward_outputs"] = list_of(form->backward_outputs, backward.num_outputs, std::identity());
    forms.append(entry);
  }
  return forms;
}

nb::capsule stage(const DlopOp& op, const nb::dict& attributes) {
  struct Owned : DlopStage {
    nb::dict values;
    Attributes read;
  };
  auto owned = std::make_unique<Owned>(DlopStage{sizeof(DlopStage), &op}, attributes);
  owned->read.read(op, attributes);
  owned->attrs = owned->read.all().data();
  owned->num_attrs = static_cast<int32_t>(owned->read.all().size());
  return nb::capsule(static_cast<DlopStage*>(owned.release()), "DlopStage", [](void* stage) noexcept {
    delete static_cast<Owned*>(static_cast<DlopStage*>(stage));
  });
}

}  // namespace dlop::python

#include "rules.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "attribute_object.h"
#include "attributes.h"
#include "base/error.h"
#include "bound_call.h"
#include "describe.h"
#include "op.h"
#include "rules/axes.h"
#include "rules/dtypes.h"
#include "rules/wiring.h"

namespace dlop::python {
namespace {

using Type = std::optional<std::pair<std::string, std::vector<DlopDim>>>;

const DlopOp& form_of(nb::handle op, int index) {
  const DlopOp* form = &from_handle(op);
  for (; index > 0 && form->next_form != nullptr; --index) form = form->next_form;
  return *form;
}

// A call without data, which the host has checked.
struct Inferred {
  Inferred(const DlopOp& form, const std::vector<Type>& types, int num_symbols, const nb::dict& attributes) {
    attrs.read(form, attributes);
    call.bind(form, attrs.all());
    for (const Type& type : types) {
      inputs.push_back(type ? DlopShape{type->second.data(), static_cast<int32_t>(type->second.size()),
                                        dlop_dtype_from_name(type->first.c_str())}
                            : DlopShape{.ndim = -1});
    }
    inputs.resize(std::max<size_t>(inputs.size(), form.num_inputs), {.ndim = -1});
    check(dlop_infer(call.get(), inputs.data(), static_cast<int32_t>(inputs.size()), num_symbols, &result));
  }

  Attributes attrs;
  BoundCall call;
  std::vector<DlopShape> inputs;
  const DlopInferred* result = nullptr;
};

nb::tuple infer(nb::handle op, int form, const std::vector<Type>& types, int num_symbols,
                const nb::dict& attributes) {
  const Inferred inferred(form_of(op, form), types, num_symbols, attributes);
  const DlopInferred& result = *inferred.result;
  const auto to_pair = [](const DlopShape& shape) -> nb::object {
    if (shape.ndim < 0) return nb::none();
    return nb::make_tuple(dlop_dtype_name(shape.dtype), list_of(shape.dims, shape.ndim, std::identity()));
  };
  return nb::make_tuple(
      list_of(result.outputs, result.num_outputs, to_pair),
      list_of(result.nodes, result.num_nodes,
              [](const DlopDimNode& node) { return nb::make_tuple(node.op, node.a, node.b); }),
      list_of(result.conditions, result.num_conditions, std::identity()));
}

nb::tuple axes(nb::handle op, int index, const std::vector<Type>& types, int num_symbols,
               const nb::dict& attributes, std::vector<bool> mapped) {
  const DlopOp& form = form_of(op, index);
  const Inferred call(form, types, num_symbols, attributes);
  const rules::Axes found = rules::axes_of(form, *impl::parse_signature(form.signature),
                                           call.attrs.all().data(), call.inputs, num_symbols);
  mapped.resize(call.inputs.size());
  nb::list shards;
  for (const rules::Axis& axis : found.shards)
    shards.append(nb::make_tuple(axis.name, axis.inputs, axis.outputs));
  return nb::make_tuple(found.batch_rank, found.depths, shards,
                        rules::folds(form, found, call.inputs, mapped));
}

nb::list autocast(nb::handle op, int form, const std::vector<std::optional<std::string>>& names,
                  const char* lower) {
  std::vector<DLDataType> dtypes(names.size());
  std::ranges::transform(names, dtypes.begin(),
                         [](auto& name) { return dlop_dtype_from_name(name.value_or("").c_str()); });
  rules::autocast(*impl::parse_signature(form_of(op, form).signature), dlop_dtype_from_name(lower), dtypes);
  return list_of(dtypes.data(), static_cast<int>(dtypes.size()), [](DLDataType dtype) {
    return dtype.bits != 0 ? nb::object(nb::str(dlop_dtype_name(dtype))) : nb::none();
  });
}

nb::tuple places(nb::handle op, int num_inputs) {
  const DlopOp& form = from_handle(op);
  const auto bounds = [](rules::Params params, int count) {
    nb::list result;
    for (int index = 0; index < std::ssize(params); ++index) {
      const rules::Positions own = rules::positions(params, index, count);
      result.append(nb::make_tuple(*own.begin(), *own.end()));
    }
    return result;
  };
  return nb::make_tuple(bounds(rules::inputs_of(form), num_inputs),
                        bounds(rules::outputs_of(form), rules::output_count(form, num_inputs)));
}

std::optional<int> form_index(nb::handle op, const std::vector<std::optional<std::string>>& formats) {
  const DlopOp* form = &from_handle(op);
  if (form->num_inputs == 0) return 0;
  const DlopOp* chosen = rules::form_for(*form, formats.size(), [&](size_t at) {
    if (!formats[at]) return rules::kAbsent;
    DlopFormat format = DLOP_FORMAT_DENSE;
    while (impl::format_name(format) != nullptr && *formats[at] != impl::format_name(format)) ++format;
    return format;
  });
  if (chosen == nullptr) return std::nullopt;
  int index = 0;
  for (; form != chosen; form = form->next_form) ++index;
  return index;
}

nb::dict plain_attributes(nb::handle handle, const nb::dict& attributes) {
  const DlopOp& op = from_handle(handle);
  Attributes attrs;
  attrs.read(op, attributes);
  nb::dict plain;
  for (int i = 0; i < op.num_attrs; ++i) plain[op.attrs[i]->name] = to_object(attrs.all()[i]);
  return plain;
}

void define_wiring(nb::module_& module) {
  using rules::Wiring;
  nb::class_<Wiring>(module, "Wiring")
      .def("__init__", [](Wiring* self, nb::handle op, int form,
                          int num_inputs) { new (self) Wiring(form_of(op, form), num_inputs); })
      .def_prop_ro("sources",
                   [](const Wiring& self) {
                     nb::list sources;
                     for (const Wiring::Source& each : self.sources())
                       sources.append(nb::make_tuple(role_name(each.role), each.position, each.optional));
                     return sources;
                   })
      .def_prop_ro("targets",
                   [](const Wiring& self) {
                     nb::list targets;
                     for (const Wiring::Target& target : self.targets()) targets.append(target.input);
                     return targets;
                   })
      .def_prop_ro("attributes", &Wiring::attributes)
      .def("obstacle", &Wiring::obstacle)
      .def("fate",
           [](const Wiring& self, int output) {
             static constexpr const char* kNames[] = {"taken", "dropped", "refused"};
             return kNames[static_cast<int>(self.fate(output))];
           })
      .def("unwanted",
           [](const Wiring& self, const std::vector<bool>& wanted) {
             return self.unwanted([&](int input) { return wanted.at(input); });
           })
      .def("reads", &Wiring::reads);
}

}  // namespace

void define_rules(nb::module_& module) {
  nb::register_exception_translator([](const std::exception_ptr& thrown, void* /*payload*/) {
    try {
      std::rethrow_exception(thrown);
    } catch (const impl::Error& error) {
      PyErr_SetString(imported("dlop._core.errors", "ArgumentError").ptr(), error.what());
    }
  });
  module.def("infer", infer);
  module.def("axes", axes);
  module.def("autocast", autocast);
  module.def("places", places);
  module.def("form_index", form_index);
  module.def("plain_attributes", plain_attributes);
  define_wiring(module);
}

}  // namespace dlop::python

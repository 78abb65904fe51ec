#include "rules.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "attribute_object.h"
#include "attributes.h"
#include "base/error.h"
#include "describe.h"
#include "op.h"
#include "registry/inference.h"
#include "rules/axes.h"
#include "rules/dtypes.h"
#include "rules/layout.h"
#include "rules/wiring.h"

namespace dlop::python {
namespace {

using Type = std::optional<std::pair<std::string, std::vector<DlopDim>>>;

const impl::Op& form_of(nb::handle op, int index) {
  const DlopOp* form = &from_handle(op);
  for (; index > 0 && form->next_form != nullptr; --index) form = form->next_form;
  return registered(*form);
}

// A call without data. It has passed inference, whose results it holds.
struct Inferred {
  Inferred(const impl::Op& form, const std::vector<Type>& types, int num_symbols, const nb::dict& attributes,
           uint64_t changing) try {
    attrs.read(form, attributes, changing);
    for (const Type& type : types) {
      inputs.push_back(type ? DlopShape{type->second.data(), static_cast<int32_t>(type->second.size()),
                                        dlop_dtype_from_name(type->first.c_str())}
                            : DlopShape{.ndim = -1});
    }
    inputs.resize(impl::input_count(form, static_cast<int>(inputs.size())), {.ndim = -1});
    impl::check_shapes(form, inputs, num_symbols);
    result.run(form, attrs.all().data(), inputs, num_symbols, changing);
  } catch (const impl::Error&) {
    impl::rethrow_about(form.name);
  }

  Attributes attrs;
  std::vector<DlopShape> inputs;
  impl::Inference result;
};

template <typename Item, typename Convert>
nb::list list_of(std::span<const Item> items, Convert convert) {
  return python::list_of(items.data(), static_cast<int>(items.size()), convert);
}

nb::tuple infer(nb::handle op, int form, const std::vector<Type>& types, int num_symbols,
                const nb::dict& attributes, uint64_t changing) {
  const Inferred call(form_of(op, form), types, num_symbols, attributes, changing);
  const auto to_pair = [](const DlopShape& shape) -> nb::object {
    if (shape.ndim < 0) return nb::none();
    return nb::make_tuple(dlop_dtype_name(shape.dtype),
                          python::list_of(shape.dims, shape.ndim, std::identity()));
  };
  const impl::DimTable& table = call.result.table();
  return nb::make_tuple(
      list_of(call.result.outputs(), to_pair),
      list_of(table.nodes(), [](const DlopDimNode& node) { return nb::make_tuple(node.op, node.a, node.b); }),
      list_of(table.conditions(), std::identity()));
}

nb::tuple axes(nb::handle op, int index, const std::vector<Type>& types, int num_symbols,
               const nb::dict& attributes, uint64_t changing, std::vector<bool> mapped) {
  const impl::Op& form = form_of(op, index);
  const Inferred call(form, types, num_symbols, attributes, changing);
  const rules::Axes found = rules::axes_of(form, call.attrs.all().data(), call.inputs, num_symbols, changing);
  mapped.resize(call.inputs.size());
  nb::list shards;
  for (const rules::Axis& axis : found.shards)
    shards.append(nb::make_tuple(axis.name, axis.inputs, axis.outputs));
  return nb::make_tuple(found.batch_rank, found.depths, shards,
                        rules::folds(form, found, call.inputs, mapped));
}

using Sizes = std::vector<int64_t>;

nb::list output_orders(nb::handle op, int form, std::vector<std::optional<std::pair<Sizes, Sizes>>> inputs,
                       const std::vector<Sizes>& shapes) {
  const impl::Signature& signature = *form_of(op, form).parsed;
  std::vector<DLTensor> tensors(inputs.size());
  std::vector<const DLTensor*> given(inputs.size());
  for (size_t at = 0; at < inputs.size(); ++at) {
    auto& input = inputs[at];
    if (!input || input->first.size() > DLOP_MAX_RANK || input->second.size() != input->first.size())
      continue;
    tensors[at] = {.ndim = static_cast<int32_t>(input->first.size()),
                   .shape = input->first.data(),
                   .strides = input->second.data()};
    given[at] = &tensors[at];
  }
  const rules::Places places = impl::places_of(signature.outputs, shapes.size());
  nb::list orders;
  for (size_t at = 0; at < shapes.size(); ++at) {
    const impl::TensorSpec& output = signature.outputs[places.index(at)];
    const bool fits = shapes[at].size() >= output.order.size() && shapes[at].size() <= DLOP_MAX_RANK;
    const rules::Order order =
        fits ? rules::output_order(signature, output, places.item(at), shapes[at], given) : rules::Order();
    orders.append(list_of(order.dims(), [](int dim) { return dim; }));
  }
  return orders;
}

nb::list autocast(nb::handle op, int form, const std::vector<std::optional<std::string>>& names,
                  const char* lower) {
  std::vector<DLDataType> dtypes(names.size());
  std::ranges::transform(names, dtypes.begin(),
                         [](auto& name) { return dlop_dtype_from_name(name.value_or("").c_str()); });
  rules::autocast(*form_of(op, form).parsed, dlop_dtype_from_name(lower), dtypes);
  return list_of(std::span<const DLDataType>(dtypes), [](DLDataType dtype) {
    return dtype.bits != 0 ? nb::object(nb::str(dlop_dtype_name(dtype))) : nb::none();
  });
}

nb::tuple places(nb::handle op, int num_inputs, std::optional<int> num_outputs) {
  const DlopOp& form = from_handle(op);
  const auto bounds = [](rules::Params params, int count) {
    const rules::Places places(params, count);
    nb::list result;
    for (int index = 0; index < std::ssize(params); ++index)
      result.append(nb::make_tuple(*places.of(index).begin(), *places.of(index).end()));
    return result;
  };
  return nb::make_tuple(
      bounds(rules::inputs_of(form), num_inputs),
      bounds(rules::outputs_of(form), num_outputs.value_or(rules::output_count(form, num_inputs))));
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

nb::dict plain_attributes(nb::handle handle, const nb::dict& attributes, uint64_t unknown) {
  const DlopOp& op = from_handle(handle);
  Attributes attrs;
  attrs.read(op, attributes, unknown);
  nb::dict plain;
  for (int i = 0; i < op.num_attrs; ++i) plain[op.attrs[i]->name] = to_object(attrs.all()[i]);
  return plain;
}

void define_wiring(nb::module_& module) {
  using rules::Wiring;
  nb::class_<Wiring>(module, "Wiring")
      .def(
          "__init__",
          [](Wiring* self, nb::handle op, int index, int num_inputs, std::optional<int> num_outputs,
             bool tangent) {
            const DlopOp& form = form_of(op, index);
            new (self) Wiring(form, num_inputs, num_outputs.value_or(rules::output_count(form, num_inputs)),
                              tangent ? rules::Direction::Tangent : rules::Direction::Backward);
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg("num_outputs") = nb::none(), nb::arg("tangent") = false)
      .def_prop_ro("written", &Wiring::written)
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
                     for (const Wiring::Target& target : self.targets()) targets.append(target.position);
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

int output_count(const DlopOp& op, const DlopAttr* attrs, size_t num_inputs) try {
  return impl::output_count(registered(op), attrs, num_inputs);
} catch (const impl::Error& error) {
  refuse("%s: %s", op.name, error.what());
}

void define_rules(nb::module_& module) {
  nb::register_exception_translator([](const std::exception_ptr& thrown, void* /*payload*/) {
    try {
      std::rethrow_exception(thrown);
    } catch (const impl::Error& error) {
      PyErr_SetObject(exception_for(error.status()).ptr(), text(error.what()).ptr());
    }
  });
  module.def("infer", infer);
  module.def("axes", axes);
  module.def("autocast", autocast);
  module.def("places", places, nb::arg(), nb::arg(), nb::arg().none());
  module.def("output_orders", output_orders);
  module.def("needless_outputs", [](nb::handle op, int form, uint64_t wanted) {
    return rules::needless_outputs(form_of(op, form), wanted);
  });
  module.def("is_elementwise", [](nb::handle op) { return rules::is_elementwise(*form_of(op, 0).parsed); });
  module.def("keeps_order", [](nb::handle op) { return rules::keeps_order(*form_of(op, 0).parsed); });
  module.def("form_index", form_index);
  module.def("plain_attributes", plain_attributes, nb::arg(), nb::arg(), nb::arg("unknown") = 0);
  define_wiring(module);
}

}  // namespace dlop::python

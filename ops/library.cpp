// The library `dlop`. docs/standard-ops.md is its reference.
#include "library.hpp"

#include <algorithm>

namespace standard {

std::string named(const char* text, const char* name) {
  std::string result;
  for (; *text != '\0'; ++text) *text == '$' ? result += name : result += *text;
  return result;
}

std::string on_floats(const char* signature, const char* name, const char* clauses) {
  return named(signature, name) + " where T: f16 | bf16 | f32 | f64" + (*clauses != '\0' ? ", " : "") +
         clauses;
}

void apply(OpResource& res, const DlopElementwise& function, std::initializer_list<Operand<Input>> inputs,
           std::initializer_list<Operand<Output>> outputs, double scale) {
  const auto* service = res.extension<DlopElementwiseService>(DLOP_ELEMENTWISE, DLOP_ELEMENTWISE_VERSION);
  if (service == nullptr) dlop::fail(DLOP_UNSUPPORTED, "this host cannot run elementwise ops");
  const DlopTensor* tensors[5];
  const auto raw = [](const auto& argument) { return argument.tensor; };
  const DlopTensor** written = std::ranges::transform(inputs, tensors, raw).out;
  std::ranges::transform(outputs, written, raw);
  const DlopAttr attr{.type = DLOP_ATTR_FLOAT, .as = {.f = scale}};
  const DlopCall call{.struct_size = sizeof call,
                      .resource = res.raw(),
                      .inputs = tensors,
                      .outputs = written,
                      .attrs = &attr,
                      .num_inputs = static_cast<int32_t>(inputs.size()),
                      .num_outputs = static_cast<int32_t>(outputs.size()),
                      .num_attrs = std::min(function.num_attrs, 1)};
  dlop::check(service->run(&call, &function));
}

dlop::View<Input> repeated(const Input& row, const Input& model) {
  int64_t strides[DLOP_MAX_RANK] = {};
  strides[model.rank() - 1] = row.stride(0);
  DLTensor rows = model.dl();
  rows.data = address(row);
  rows.strides = strides;
  return dlop::View<Input>(rows);
}

}  // namespace standard

DLOP_LIBRARY(dlop, lib) {
  standard::define_linear_ops(lib);
  standard::define_fp8_ops(lib);
  standard::define_norm_ops(lib);
  standard::define_elementwise_ops(lib);
  standard::define_view_ops(lib);
}

#include "onnxruntime/schema.h"

namespace dlop::bridge::ort {
namespace {

const DlopOp& dense_form(const DlopOp& first) {
  const DlopOp* form = rules::form_for(first, first.num_inputs, [](size_t) { return DLOP_FORMAT_DENSE; });
  return *(form != nullptr ? form : &first);
}

bool share_a_dtype(const DlopParam& a, const DlopParam& b) {
  if (a.num_dtypes == 1 && b.num_dtypes == 1) return kDtypes.code(a.dtypes[0]) == kDtypes.code(b.dtypes[0]);
  return a.type_variable >= 0 && a.type_variable == b.type_variable;
}

}  // namespace

Side::Side(std::vector<const DlopParam*> all) : params(std::move(all)) {
  while (singles < params.size() && !rules::has(*params[singles], DLOP_PARAM_VARIADIC)) ++singles;
  for (size_t i = singles + 1; i < params.size(); ++i) {
    homogeneous &= share_a_dtype(*params[singles], *params[i]);
  }
}

ONNXTensorElementDataType Side::fixed_type(size_t index) const {
  if (index >= singles && (!has_tail() || !homogeneous)) return ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED;
  const DlopParam& param = *params[std::min(index, singles)];
  return param.num_dtypes == 1 ? kDtypes.code(param.dtypes[0]) : ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED;
}

Schema::Schema(const DlopOp& first_form, bool changing)
    : op(dense_form(first_form)),
      name(std::string(op.name) + (changing ? ".changing" : "")),
      inputs({op.inputs, op.inputs + op.num_inputs}) {
  for (const DlopAttrParam* attr : std::span(op.attrs, changing ? op.num_attrs : 0)) {
    if (attr->type == DLOP_ATTR_INT || attr->type == DLOP_ATTR_INTS || attr->type == DLOP_ATTR_FLOAT) {
      numbers.push_back(attr);
    }
  }
  std::vector<const DlopParam*> all;
  for (const DlopParam* param : rules::outputs_of(op)) {
    if (!rules::has(*param, DLOP_PARAM_SAVED)) all.push_back(param);
  }
  for (const DlopParam* param : inputs.params) {
    if (rules::has(*param, DLOP_PARAM_MUT)) all.push_back(param);
  }
  results = Side(std::move(all));
}

std::vector<size_t> Schema::input_indices(size_t count, const std::vector<std::string>& none) const {
  const auto is_dropped = [&](size_t param) {
    return param > inputs.singles && std::ranges::count(none, inputs.params[param]->name) > 0;
  };
  size_t tensors = count - std::min(count, numbers.size());
  for (size_t param = 0; param < inputs.params.size(); ++param) tensors += is_dropped(param) ? 1 : 0;
  const rules::Places places(inputs.params, tensors);
  std::vector<size_t> indices(std::max<size_t>(tensors, places.size()), kNowhere);
  for (size_t position = 0, index = numbers.size(); position < indices.size() && index < count; ++position) {
    if (!is_dropped(places.index(position))) indices[position] = index++;
  }
  return indices;
}

std::vector<size_t> written_positions(const DlopOp& op, size_t count) {
  const rules::Places places(rules::inputs_of(op), count);
  std::vector<size_t> positions;
  for (int param = 0; param < op.num_inputs; ++param) {
    if (!rules::has(*op.inputs[param], DLOP_PARAM_MUT)) continue;
    for (const int position : places.of(param)) positions.push_back(position);
  }
  return positions;
}

}  // namespace dlop::bridge::ort

#include "onnxruntime/custom_op.h"

#include <ranges>

#include "onnxruntime/node.h"
#include "onnxruntime/shapes.h"

namespace dlop::bridge::ort {
namespace {

const CustomOp& self(const OrtCustomOp* op) { return *static_cast<const CustomOp*>(op); }

const DlopOp& dense_form(const DlopOp* first) {
  const DlopOp* form = rules::form_for(*first, first->num_inputs, [](size_t) { return DLOP_FORMAT_DENSE; });
  return form != nullptr ? *form : *first;
}

bool is_variadic(const DlopParam* param) {
  return param != nullptr && rules::has(*param, DLOP_PARAM_VARIADIC);
}

// Every tensor is optional and of any type to ONNX Runtime, so that the op's own checks give the messages.
OrtCustomOpInputOutputCharacteristic characteristic(const DlopParam* param) {
  return is_variadic(param) ? INPUT_OUTPUT_VARIADIC : INPUT_OUTPUT_OPTIONAL;
}

// Without inference, ONNX Runtime gives an output its fixed type, or else that of the node's last input.
bool needs_no_inference(const DlopOp& op, const DlopParam& output) {
  const auto has_its_type = [&](const DlopParam* input) {
    return output.type_variable >= 0 && input->type_variable == output.type_variable;
  };
  return output.num_dtypes == 1 ||
         (op.num_inputs > 0 && std::ranges::all_of(rules::inputs_of(op), has_its_type));
}

// Before 1.28, ONNX Runtime aborts if inference describes an output that the node does not list, and it does
// not tell how many the node lists. So either the schema requires an output, or inference skips it.
void infer_only_listed_outputs(CustomOp& custom) {
  const auto can_be_skipped = [&](const DlopParam* output) {
    return rules::has(*output, DLOP_PARAM_OPTIONAL) && needs_no_inference(custom.op, *output);
  };
  if (std::ranges::all_of(custom.outputs | std::views::drop(1), can_be_skipped)) {
    custom.inferable = 1;
  } else {
    // ONNX requires every output before a variadic one.
    custom.requires_last_output = !is_variadic(custom.outputs.back());
    custom.inferable = custom.outputs.size() - (custom.requires_last_output ? 0 : 1);
  }
}

const DlopParam* output_at(const OrtCustomOp* op, size_t index) {
  return index < self(op).outputs.size() ? self(op).outputs[index] : nullptr;
}

// A fixed type holds even where the shapes are too little known for inference.
ONNXTensorElementDataType output_type(const OrtCustomOp* op, size_t index) {
  const DlopParam* param = output_at(op, index);
  return param != nullptr && param->num_dtypes == 1 ? kDtypes.code(param->dtypes[0])
                                                    : ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED;
}

// GetMayInplace is not told which op it is about, so each pair of an input and an output has its own.
constexpr int kMostHinted = 4;
using MayInplace = decltype(OrtCustomOp::GetMayInplace);

template <int Pair>
size_t may_inplace(int** inputs, int** outputs) {
  static int input = Pair / kMostHinted, output = Pair % kMostHinted;
  *inputs = &input;
  *outputs = &output;
  return 1;
}

template <int... Pairs>
MayInplace first_hint(const std::vector<const DlopParam*>& outputs, std::integer_sequence<int, Pairs...>) {
  static constexpr MayInplace kHints[] = {may_inplace<Pairs>...};
  for (int output = 0; output < std::min<int>(kMostHinted, outputs.size()); ++output) {
    const DlopParam& param = *outputs[output];
    // ONNX Runtime would look up a tensor that the node may have left out.
    const bool always_there = !rules::has(param, DLOP_PARAM_OPTIONAL | DLOP_PARAM_VARIADIC);
    if (rules::has(param, DLOP_PARAM_REUSES | DLOP_PARAM_VIEWS) && always_there &&
        param.alias < kMostHinted) {
      return kHints[param.alias * kMostHinted + output];
    }
  }
  return nullptr;
}

}  // namespace

CustomOp::CustomOp(const OrtApi& api, const DlopOp& op, DLDeviceType platform, bool checks_output_index)
    : OrtCustomOp{}, api(api), op(dense_form(&op)), platform(platform) {
  for (const DlopParam* param : rules::outputs_of(this->op)) {
    if (!rules::has(*param, DLOP_PARAM_SAVED)) outputs.push_back(param);
  }
  if (!checks_output_index) infer_only_listed_outputs(*this);
  using Op = const OrtCustomOp*;
  version = kApiVersion;
  GetName = [](Op op) { return self(op).op.name; };
  GetExecutionProviderType = [](Op op) {
    return self(op).platform == kDLCPU ? "CPUExecutionProvider" : "CUDAExecutionProvider";
  };
  GetStartVersion = [](Op) { return 1; };

  GetInputTypeCount = [](Op op) -> size_t { return self(op).op.num_inputs; };
  GetInputType = [](Op, size_t) { return ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED; };
  GetInputCharacteristic = [](Op op, size_t index) { return characteristic(self(op).op.inputs[index]); };
  GetInputMemoryType = [](Op, size_t) { return OrtMemTypeDefault; };
  // A node has at least one output, and one that is refused must get far enough to say why.
  GetOutputTypeCount = [](Op op) { return std::max<size_t>(self(op).outputs.size(), 1); };
  GetOutputType = output_type;
  // Unlike a required output, a variadic one with at least one tensor may have the empty name.
  GetOutputCharacteristic = [](Op op, size_t index) {
    const bool required = self(op).requires_last_output && index + 1 == self(op).outputs.size();
    return required ? INPUT_OUTPUT_VARIADIC : characteristic(output_at(op, index));
  };
  GetVariadicInputMinArity = [](Op) { return 0; };
  GetVariadicOutputMinArity = [](Op op) { return self(op).requires_last_output ? 1 : 0; };
  GetVariadicInputHomogeneity = GetVariadicOutputHomogeneity = [](Op) { return 1; };

  GetMayInplace = first_hint(outputs, std::make_integer_sequence<int, kMostHinted * kMostHinted>());
  ReleaseMayInplace = [](int*, int*) {};

  // ONNX Runtime ignores a failure here, and the run will repeat it.
  InferOutputShapeFn = [](Op op, OrtShapeInferContext* node) -> OrtStatus* {
    const CustomOp& custom = self(op);
    const auto infer = [&] { infer_outputs(custom.api, custom.op, custom.inferable, *node); };
    succeeded(custom.api, guarded(custom.api, infer));
    return nullptr;
  };
  CreateKernelV2 = [](Op op, const OrtApi*, const OrtKernelInfo* info, void** node) {
    const CustomOp& custom = self(op);
    return guarded(custom.api, [&] { *node = new Node(custom.api, *info, custom.op, custom.platform); });
  };
  KernelComputeV2 = [](void* node, OrtKernelContext* run) { return static_cast<Node*>(node)->compute(*run); };
  KernelDestroy = [](void* node) { delete static_cast<Node*>(node); };
}

}  // namespace dlop::bridge::ort

#include "onnxruntime/custom_op.h"

#include <ranges>

#include "onnxruntime/node.h"
#include "onnxruntime/reuse.h"
#include "onnxruntime/shapes.h"

namespace dlop::bridge::ort {
namespace {

const CustomOp& self(const OrtCustomOp* op) { return *static_cast<const CustomOp*>(op); }
const Schema& schema_of(const OrtCustomOp* op) { return self(op).schema; }

// Every tensor is optional and of any type to ONNX Runtime, so that the op's own checks give the messages.
OrtCustomOpInputOutputCharacteristic characteristic(bool is_variadic) {
  return is_variadic ? INPUT_OUTPUT_VARIADIC : INPUT_OUTPUT_OPTIONAL;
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
  const Side& results = custom.schema.results;
  const auto can_be_skipped = [&](const DlopParam* output) {
    return rules::has(*output, DLOP_PARAM_OPTIONAL) && needs_no_inference(custom.schema.op, *output);
  };
  if (std::ranges::all_of(results.params | std::views::drop(1), can_be_skipped)) {
    custom.inferable = 1;
  } else {
    // ONNX requires every output before a variadic one.
    custom.requires_last_output = !results.has_tail();
    custom.inferable = results.singles;
  }
}

}  // namespace

CustomOp::CustomOp(const OrtApi& api, Schema described, DLDeviceType platform, bool checks_output_index)
    : OrtCustomOp{}, api(api), schema(std::move(described)), platform(platform) {
  if (!checks_output_index) infer_only_listed_outputs(*this);
  using Op = const OrtCustomOp*;
  version = kApiVersion;
  GetName = [](Op op) { return schema_of(op).name.c_str(); };
  GetExecutionProviderType = [](Op op) {
    return self(op).platform == kDLCPU ? "CPUExecutionProvider" : "CUDAExecutionProvider";
  };
  GetStartVersion = [](Op) { return 1; };

  GetInputTypeCount = [](Op op) { return schema_of(op).numbers.size() + schema_of(op).inputs.num_formals(); };
  GetInputType = [](Op, size_t) { return ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED; };
  GetInputCharacteristic = [](Op op, size_t index) {
    return characteristic(index == schema_of(op).numbers.size() + schema_of(op).inputs.singles);
  };
  GetInputMemoryType = [](Op op, size_t index) {
    return index < schema_of(op).numbers.size() ? OrtMemTypeCPUInput : OrtMemTypeDefault;
  };
  // A node has at least one output, and one that is refused must get far enough to say why.
  GetOutputTypeCount = [](Op op) { return std::max<size_t>(schema_of(op).results.num_formals(), 1); };
  // A fixed type holds even where the shapes are too little known for inference.
  GetOutputType = [](Op op, size_t index) { return schema_of(op).results.fixed_type(index); };
  // Unlike a required output, a variadic one with at least one tensor may have the empty name.
  GetOutputCharacteristic = [](Op op, size_t index) {
    const Side& results = schema_of(op).results;
    const bool is_last = index + 1 == results.num_formals();
    return characteristic(is_last && (results.has_tail() || self(op).requires_last_output));
  };
  GetVariadicInputMinArity = [](Op) { return 0; };
  GetVariadicOutputMinArity = [](Op op) { return self(op).requires_last_output ? 1 : 0; };
  // ONNX Runtime guesses types only for homogeneous ones.
  GetVariadicInputHomogeneity = [](Op op) { return schema_of(op).inputs.homogeneous ? 1 : 0; };
  GetVariadicOutputHomogeneity = [](Op op) { return schema_of(op).results.homogeneous ? 1 : 0; };

  GetMayInplace = reuse_hints(schema);
  ReleaseMayInplace = [](int*, int*) {};

  // ONNX Runtime ignores a status from here. It catches exceptions, since ONNX's own inference throws them.
  InferOutputShapeFn = [](Op op, OrtShapeInferContext* node) -> OrtStatus* {
    infer_outputs(self(op).api, schema_of(op), self(op).inferable, *node);
    return nullptr;
  };
  CreateKernelV2 = [](Op op, const OrtApi*, const OrtKernelInfo* info, void** node) {
    const CustomOp& custom = self(op);
    return guarded(custom.api, [&] { *node = new Node(custom.api, *info, custom.schema, custom.platform); });
  };
  KernelComputeV2 = [](void* node, OrtKernelContext* run) { return static_cast<Node*>(node)->compute(*run); };
  KernelDestroy = [](void* node) { delete static_cast<Node*>(node); };
}

}  // namespace dlop::bridge::ort

#include "onnxruntime/shapes.h"

#include <atomic>
#include <span>

#include "onnxruntime/attributes.h"

namespace dlop::bridge::ort {
namespace {

using TypeAndShape = OrtTensorTypeAndShapeInfo;

// A name that equals no other size's.
std::string unknown_size() {
  static std::atomic<uint64_t> count = 0;
  return fmt::format("dlop_unknown_{}", count++);
}

// ONNX's names of sizes, by the numbers that dlop_infer gives them.
class Symbols {
 public:
  int32_t count() const { return static_cast<int32_t>(names_.size()); }

  DlopDim number(std::string name) {
    if (name.empty()) name = unknown_size();
    const auto at = std::ranges::find(names_, name) - names_.begin();
    if (at == count()) names_.push_back(std::move(name));
    return DLOP_DIM_SYMBOL(at);
  }

  std::string name(DlopDim dim) const {
    return DLOP_DIM_IS_NUMBER(dim) ? fmt::to_string(dim) : names_[DLOP_DIM_SYMBOL_NUMBER(dim)];
  }

  // A derived size is named by its formula, so that equal ones match. Down a deep model those would explode.
  void add(const DlopDimNode& node) {
    static constexpr const char* kOps[] = {"", "+", "-", "*", "//", "%", "min", "max", "==", "!=", "<", "<="};
    constexpr size_t kLongest = 100;
    const bool known = node.op != DLOP_DIM_DATA_DEPENDENT && node.op < std::ssize(kOps);
    const std::string formula =
        known ? fmt::format("({} {} {})", name(node.a), kOps[node.op], name(node.b)) : "";
    names_.push_back(known && formula.size() <= kLongest ? formula : unknown_size());
  }

 private:
  std::vector<std::string> names_;
};

struct Inputs {
  std::vector<std::vector<DlopDim>> dims;
  std::vector<DlopShape> shapes;
  bool ranked = true;
  DLDataType last_dtype{};  // ONNX Runtime's guess for an output that it is told nothing about
};

Inputs read_inputs(const OrtApi& api, const DlopOp& op, const OrtShapeInferContext& node, Symbols& symbols) {
  size_t count = 0;
  check(api, api.ShapeInferContext_GetInputCount(&node, &count));
  Inputs inputs{std::vector<std::vector<DlopDim>>(count), std::vector<DlopShape>(count, {nullptr, -1})};
  for (size_t i = 0; i < count; ++i) {
    TypeAndShape* info = nullptr;
    if (!succeeded(api, api.ShapeInferContext_GetInputTypeShape(&node, i, &info)) || !info) continue;
    ONNXTensorElementDataType type{};
    size_t rank = 0;
    check(api, api.GetTensorElementType(info, &type));
    check(api, api.GetDimensionsCount(info, &rank));
    if (type == ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED) continue;
    inputs.last_dtype = kDtypes.dtype(type);
    std::vector<DlopDim>& dims = inputs.dims[i] = std::vector<DlopDim>(rank);
    std::vector<const char*> names(rank);
    check(api, api.GetDimensions(info, dims.data(), rank));
    check(api, api.GetSymbolicDimensions(info, names.data(), rank));
    // An unknown shape looks like a scalar's. Only the signature may know better.
    if (const DlopParam& param = rules::param_at(rules::inputs_of(op), i, inputs.dims.size()); rank == 0) {
      inputs.ranked &= param.rank >= 0 && !rules::has(param, DLOP_PARAM_BATCHED);
      dims.resize(rank = std::max(param.rank, 0), -1);
      names.resize(rank);
    }
    for (size_t dim = 0; dim < rank; ++dim) {
      if (dims[dim] < 0) dims[dim] = symbols.number(names[dim] != nullptr ? names[dim] : "");
    }
    inputs.shapes[i] = {dims.data(), static_cast<int32_t>(rank), kDtypes.dtype(type)};
  }
  return inputs;
}

// dlop_infer takes a symbol not to be 1. In ONNX it may be, and then another input may decide the size that
// an output was found to take from it. So this infers again, with 1 for the symbol.
bool may_broadcast(host::BoundCall& call, Inputs inputs, int32_t num_symbols, int output, int dim,
                   DlopDim size) {
  if (DLOP_DIM_SYMBOL_NUMBER(size) >= num_symbols) return false;
  for (size_t i = 0; i < inputs.dims.size(); ++i) {
    std::ranges::replace(inputs.dims[i], size, DlopDim{1});
    inputs.shapes[i].dims = inputs.dims[i].data();
  }
  try {
    return call.infer(inputs.shapes, num_symbols).outputs[output].dims[dim] != 1;
  } catch (const host::Error&) {
    return true;
  }
}

Owned<TypeAndShape> make_type(const OrtApi& api, DLDataType dtype) {
  TypeAndShape* info = nullptr;
  check(api, api.CreateTensorTypeAndShapeInfo(&info));
  Owned<TypeAndShape> owned(info, api.ReleaseTensorTypeAndShapeInfo);
  check(api, api.SetTensorElementType(info, kDtypes.code(dtype)));
  return owned;
}

}  // namespace

void infer_outputs(const OrtApi& api, const DlopOp& op, size_t limit, OrtShapeInferContext& node) {
  Symbols symbols;
  const Inputs inputs = read_inputs(api, op, node, symbols);
  const AttributeList attributes = read_attributes(api, node, op);
  host::BoundCall call(host::Context(), op, attributes.all()), again(host::Context(), op, attributes.all());
  const int32_t num_symbols = symbols.count();
  const DlopInferred& inferred = call.infer(inputs.shapes, num_symbols);
  for (const DlopDimNode& each : std::span(inferred.nodes, inferred.num_nodes)) symbols.add(each);

  size_t index = 0;
  for (int i = 0; i < inferred.num_outputs && index < limit; ++i) {
    const DlopParam& param = rules::param_at(rules::outputs_of(op), i, inferred.num_outputs);
    if (rules::has(param, DLOP_PARAM_SAVED)) continue;
    const DlopShape& shape = inferred.outputs[i];
    if (++index; shape.ndim < 0) continue;
    // A type can only be given with a shape. Where the guess would fail the run, inputs that look like
    // scalars are taken to be, and the run checks that.
    const bool guessed =
        param.num_dtypes == 1 || kDtypes.code(shape.dtype) == kDtypes.code(inputs.last_dtype);
    if (!inputs.ranked && guessed) continue;
    std::vector<int64_t> sizes(shape.dims, shape.dims + shape.ndim);
    std::vector<std::string> names(shape.ndim);
    std::vector<const char*> pointers;
    for (int dim = 0; dim < shape.ndim; ++dim) {
      if (const DlopDim size = sizes[dim]; !DLOP_DIM_IS_NUMBER(size)) {
        names[dim] =
            rules::has(param, DLOP_PARAM_BATCHED) && may_broadcast(again, inputs, num_symbols, i, dim, size)
                ? unknown_size()
                : symbols.name(size);
        sizes[dim] = -1;
      }
      pointers.push_back(names[dim].c_str());
    }
    const Owned<TypeAndShape> info = make_type(api, shape.dtype);
    check(api, api.SetDimensions(info.get(), sizes.data(), sizes.size()));
    check(api, api.SetSymbolicDimensions(info.get(), pointers.data(), pointers.size()));
    // This fails for the last outputs if the node leaves them out.
    succeeded(api, api.ShapeInferContext_SetOutputTypeShape(&node, index - 1, info.get()));
  }
}

}  // namespace dlop::bridge::ort

#include "onnxruntime/shapes.h"

#include <atomic>
#include <span>
#include <unordered_map>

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
    const auto [at, is_new] = numbers_.try_emplace(name, count());
    if (is_new) names_.push_back(std::move(name));
    return DLOP_DIM_SYMBOL(at->second);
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
  std::unordered_map<std::string, int32_t> numbers_;
};

// An input as the graph declares it. An absent one has no dtype.
struct Declared {
  DLDataType dtype{};
  bool present = false;
  std::vector<DlopDim> dims;
};

std::vector<Declared> read_inputs(const OrtApi& api, const OrtShapeInferContext& node, Symbols& symbols) {
  size_t count = 0;
  check(api, api.ShapeInferContext_GetInputCount(&node, &count));
  std::vector<Declared> inputs(count);
  for (size_t i = 0; i < count; ++i) {
    TypeAndShape* info = nullptr;
    if (!succeeded(api, api.ShapeInferContext_GetInputTypeShape(&node, i, &info)) || !info) continue;
    ONNXTensorElementDataType type{};
    size_t rank = 0;
    check(api, api.GetTensorElementType(info, &type));
    check(api, api.GetDimensionsCount(info, &rank));
    if (type == ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED) continue;
    std::vector<DlopDim> dims(rank);
    std::vector<const char*> names(rank);
    check(api, api.GetDimensions(info, dims.data(), rank));
    check(api, api.GetSymbolicDimensions(info, names.data(), rank));
    for (size_t dim = 0; dim < rank; ++dim) {
      if (dims[dim] < 0) dims[dim] = symbols.number(names[dim] != nullptr ? names[dim] : "");
    }
    inputs[i] = {kDtypes.dtype(type), true, std::move(dims)};
  }
  return inputs;
}

std::vector<DlopShape> shapes_of(const std::vector<Declared>& tensors) {
  std::vector<DlopShape> shapes;
  shapes.reserve(tensors.size());
  for (const Declared& each : tensors) {
    shapes.push_back(
        {each.dims.data(), each.present ? static_cast<int32_t>(each.dims.size()) : -1, each.dtype});
  }
  return shapes;
}

// dlop_infer takes a symbol not to be 1. In ONNX it may be, and then another input may decide the size that
// an output was found to take from it. So this infers again, with 1 for the symbol.
bool may_broadcast(host::BoundCall& call, std::vector<Declared> tensors, int32_t num_symbols, int output,
                   int dim, DlopDim size) {
  if (DLOP_DIM_SYMBOL_NUMBER(size) >= num_symbols) return false;
  for (Declared& each : tensors) std::ranges::replace(each.dims, size, DlopDim{1});
  try {
    return call.infer(shapes_of(tensors), num_symbols).outputs[output].dims[dim] != 1;
  } catch (const host::Error&) {
    return true;
  }
}

class NodeInference {
 public:
  NodeInference(const OrtApi& api, const Schema& schema, size_t limit, OrtShapeInferContext& node)
      : api_(api), schema_(schema), op_(schema.op), limit_(limit), node_(node) {}

  void run() {
    inputs_ = read_inputs(api_, node_, symbols_);
    for (size_t index = 0; index < inputs_.size(); ++index) {
      if (!inputs_[index].present) continue;
      const bool is_number = index < schema_.numbers.size();
      if (is_number) numbers_.push_back(index);
      const bool is_mixed = !is_number && schema_.inputs.is_mixed_at(index - schema_.numbers.size());
      guess_ = is_mixed ? DLDataType{} : inputs_[index].dtype;
    }
    const Attributes attributes = read_attributes(api_, node_, op_);
    find_tensors(attributes.none);
    const size_t shown = op_.num_outputs == 0 && !numbers_.empty() ? 0 : describe_outputs(attributes);
    describe_written(shown);
  }

  // After a failure: whether the node is surely wrong, and ONNX Runtime may lack an output's type.
  bool must_refuse() const {
    bool lacks_type = false;
    for (size_t index = 0; index < schema_.results.num_formals(); ++index) {
      lacks_type |= schema_.results.fixed_type(index) == ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED &&
                    (schema_.results.is_mixed_at(index) || !schema_.inputs.homogeneous);
    }
    return lacks_type && ranked_ && numbers_.empty();
  }

 private:
  // An unknown shape looks like a scalar's. Only the signature may know better.
  static bool tells_rank(const DlopParam& param) {
    return param.rank >= 0 && !rules::has(param, DLOP_PARAM_BATCHED);
  }

  const DlopParam& input_at(size_t position) const {
    return rules::param_at(rules::inputs_of(op_), position, tensors_.size());
  }

  void find_tensors(const std::vector<std::string>& none) {
    for (const size_t index : schema_.input_indices(inputs_.size(), none)) {
      tensors_.push_back(index == kNowhere ? Declared{} : inputs_[index]);
    }
    for (size_t position = 0; position < tensors_.size(); ++position) {
      Declared& tensor = tensors_[position];
      if (!tensor.present || !tensor.dims.empty()) continue;
      ranked_ &= tells_rank(input_at(position));
      for (int dim = 0; dim < input_at(position).rank; ++dim) tensor.dims.push_back(symbols_.number(""));
    }
  }

  bool sizes_change() const {
    return std::ranges::any_of(
        numbers_, [&](size_t index) { return (schema_.numbers[index]->flags & DLOP_ATTR_PARAM_SIZE) != 0; });
  }

  // Binding needs a value for each number that is an input. Any that the op accepts will do, since no dtype
  // or rank depends on it. It throws if the op accepts none of a few.
  host::BoundCall bind(const Attributes& attributes) const {
    for (int attempt = 0;; ++attempt) {
      constexpr int kAttempts = 9;
      const int64_t integer = (attempt / 3 + 1) % 3;
      const double real = static_cast<double>((attempt + 1) % 3) / 2;
      AttributeList stand_ins(op_);
      for (const size_t index : numbers_) {
        const DlopAttrParam& param = *schema_.numbers[index];
        if ((param.flags & DLOP_ATTR_PARAM_FIXED) != 0) refuse(op_, "'{}' cannot change", param.name);
        if (param.type == DLOP_ATTR_INTS) {
          const std::vector<DlopDim>& dims = inputs_[index].dims;
          if (dims.size() != 1 || dims[0] < 0 || dims[0] > DLOP_MAX_RANK) {
            refuse(op_, "the length of '{}' is unknown", param.name);
          }
          stand_ins.add(param, std::vector<int64_t>(dims[0], integer));
        } else if (param.default_value == nullptr) {
          param.type == DLOP_ATTR_INT ? stand_ins.add(param, integer) : stand_ins.add(param, real);
        }
      }
      std::vector<DlopAttr> attrs = attributes.values.all();
      attrs.insert(attrs.end(), stand_ins.all().begin(), stand_ins.all().end());
      try {
        return {host::Context(), op_, attrs};
      } catch (const host::Error&) {
        if (numbers_.empty() || attempt + 1 == kAttempts) throw;
      }
    }
  }

  // Returns how many of them the node may list.
  size_t describe_outputs(const Attributes& attributes) {
    // The true sizes need not fit a stand-in, and would prove nothing about the outputs'.
    const bool hides_sizes = sizes_change();
    std::vector<Declared> tensors = tensors_;
    for (Declared& tensor : std::span(tensors).first(hides_sizes ? tensors.size() : 0)) {
      for (DlopDim& dim : tensor.dims) dim = symbols_.number("");
    }
    host::BoundCall call = bind(attributes), again = bind(attributes);
    const int32_t num_symbols = symbols_.count();
    const DlopInferred& inferred = call.infer(shapes_of(tensors), num_symbols);
    for (const DlopDimNode& each : std::span(inferred.nodes, inferred.num_nodes)) symbols_.add(each);

    size_t shown = 0;
    for (int i = 0; i < inferred.num_outputs; ++i) {
      const DlopParam& param = rules::param_at(rules::outputs_of(op_), i, inferred.num_outputs);
      if (rules::has(param, DLOP_PARAM_SAVED)) continue;
      const DlopShape& shape = inferred.outputs[i];
      describe(shown++, shape, ranked_, [&](int dim) {
        const DlopDim size = shape.dims[dim];
        return hides_sizes || (!DLOP_DIM_IS_NUMBER(size) && rules::has(param, DLOP_PARAM_BATCHED) &&
                               may_broadcast(again, tensors, num_symbols, i, dim, size));
      });
    }
    return shown;
  }

  void describe_written(size_t index) {
    const std::vector<DlopShape> shapes = shapes_of(tensors_);
    for (const size_t position : written_positions(op_, tensors_.size())) {
      const DlopParam& param = input_at(position);
      const bool ranked = ranked_ || tells_rank(param) || shapes[position].ndim > std::max(param.rank, 0);
      describe(index++, shapes[position], ranked, [](int) { return false; });
    }
  }

  // Whether ONNX Runtime gets the type of an output right when it is told nothing.
  bool guesses(size_t index, DLDataType dtype) const {
    return schema_.results.fixed_type(index) != ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED ||
           (!schema_.results.is_mixed_at(index) && kDtypes.code(dtype) == kDtypes.code(guess_));
  }

  template <typename IsUnknown>
  void describe(size_t index, const DlopShape& shape, bool ranked, IsUnknown is_unknown) {
    // A type can only be given with a shape. Where the guess would fail the run, inputs that look like
    // scalars are taken to be, and the run checks that.
    if (index >= limit_ || shape.ndim < 0 || (!ranked && guesses(index, shape.dtype))) return;
    std::vector<int64_t> sizes(shape.dims, shape.dims + shape.ndim);
    std::vector<std::string> names(shape.ndim);
    std::vector<const char*> pointers;
    for (int dim = 0; dim < shape.ndim; ++dim) {
      if (const bool unknown = is_unknown(dim); unknown || !DLOP_DIM_IS_NUMBER(sizes[dim])) {
        names[dim] = unknown ? unknown_size() : symbols_.name(sizes[dim]);
        sizes[dim] = -1;
      }
      pointers.push_back(names[dim].c_str());
    }
    TypeAndShape* info = nullptr;
    check(api_, api_.CreateTensorTypeAndShapeInfo(&info));
    const Owned<TypeAndShape> owned(info, api_.ReleaseTensorTypeAndShapeInfo);
    check(api_, api_.SetTensorElementType(info, kDtypes.code(shape.dtype)));
    check(api_, api_.SetDimensions(info, sizes.data(), sizes.size()));
    check(api_, api_.SetSymbolicDimensions(info, pointers.data(), pointers.size()));
    // This fails for the last outputs if the node leaves them out.
    succeeded(api_, api_.ShapeInferContext_SetOutputTypeShape(&node_, index, info));
  }

  const OrtApi& api_;
  const Schema& schema_;
  const DlopOp& op_;
  const size_t limit_;
  OrtShapeInferContext& node_;
  Symbols symbols_;
  std::vector<Declared> inputs_;   // the node's
  std::vector<Declared> tensors_;  // the call's
  std::vector<size_t> numbers_;    // the indices of those that are inputs
  DLDataType guess_{};             // ONNX Runtime's, for an output that it is told nothing about
  bool ranked_ = true;
};

}  // namespace

void infer_outputs(const OrtApi& api, const Schema& schema, size_t limit, OrtShapeInferContext& node) {
  NodeInference inference(api, schema, limit, node);
  try {
    inference.run();
  } catch (const std::exception&) {
    if (inference.must_refuse()) throw;
  }
}

}  // namespace dlop::bridge::ort

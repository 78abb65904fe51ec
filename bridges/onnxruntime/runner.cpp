#include "onnxruntime/runner.h"

#include <utility>

#include "onnxruntime/node.h"

namespace dlop::bridge::ort {
namespace {

// Keys come from the context, since only then does each replay of a CUDA graph get a new one. The offsets of
// a node's runners start too far apart to meet.
host::Context make_context(Services& services, int64_t threads, const DlopRandomKey& key, uint64_t runner) {
  const DlopServices table = services.table();
  host::Context context(&table);
  context.set(DLOP_SETTING_THREADS, threads);
  context.set_random_state(key.seed, key.offset + (runner << 52));
  return context;
}

size_t bytes_of(const DLTensor& tensor) {
  size_t bytes = tensor.dtype.bits / 8;
  for (int dim = 0; dim < tensor.ndim; ++dim) bytes *= tensor.shape[dim];
  return bytes;
}

}  // namespace

Runner::Runner(Node& node)
    : node_(node),
      api_(node.api_),
      services_{api_, node.allocator_.get(), node.device_},
      context_(make_context(services_, node.threads_, node.key_, node.runners_++)),
      input_list_(node.inputs_.size()),
      arguments_{.struct_size = sizeof arguments_,
                 .inputs = input_list_.data(),
                 .num_inputs = static_cast<int32_t>(input_list_.size()),
                 .allocate = allocate,
                 .allocate_context = this} {
  for (const Node::Input& input : node.inputs_) inputs_.push_back({input.tensor, input.index});
  if (node.numbers_.empty()) call_.emplace(context_, node.op_, node.attributes_.values.all());
}

void Runner::run(OrtKernelContext& run) {
  services_.run = &run;
  if (!node_.numbers_.empty()) read_numbers(run);
  read_inputs(run);
  const bool is_new = !std::exchange(planned_, false);
  if (is_new) plan();
  for (Output& output : outputs_) {
    DLTensor& tensor = output.tensor.dl;
    if (output.source == Output::Source::kGraph) tensor.data = graph_output(output, tensor, is_new);
  }
  if (!written_.empty()) copy_written(is_new);
  planned_ = true;
  if (services_.device.device_type != kDLCPU) {
    check(api_, api_.KernelContext_GetGPUComputeStream(&run, &arguments_.stream));
  }

  DlopError* const error = dlop_run(call_->get(), &arguments_);
  if (!scratch_.empty()) free_scratch();
  if (error == nullptr) return;
  if (!allocation_failure_) host::check(error);
  dlop_error_free(error);
  std::rethrow_exception(std::exchange(allocation_failure_, nullptr));
}

void Runner::read_numbers(OrtKernelContext& run) {
  AttributeList numbers(node_.op_);
  std::vector<int64_t> sizes;
  for (const auto [param, index] : node_.numbers_) {
    const OrtValue* value = nullptr;
    check(api_, api_.KernelContext_GetInput(&run, index, &value));
    add_input(api_, numbers, node_.op_, *param, *value);
    if ((param->flags & DLOP_ATTR_PARAM_SIZE) == 0) continue;
    const DlopAttr& attr = numbers.all().back();
    sizes.push_back(attr.type == DLOP_ATTR_INT ? attr.as.i : attr.count);
    if (attr.type == DLOP_ATTR_INTS) sizes.insert(sizes.end(), attr.as.ints, attr.as.ints + attr.count);
  }
  std::vector<DlopAttr> attrs = node_.attributes_.values.all();
  attrs.insert(attrs.end(), numbers.all().begin(), numbers.all().end());
  if (call_) {
    call_->rebind(attrs);
  } else {
    call_.emplace(context_, node_.op_, attrs);
  }
  planned_ &= sizes == sizes_;
  sizes_ = std::move(sizes);
}

// A node's inputs keep their dtypes and their presence, so only a new shape needs a new plan.
void Runner::read_inputs(OrtKernelContext& run) {
  for (size_t i = 0; i < inputs_.size(); ++i) {
    Input& input = inputs_[i];
    const OrtValue* value = nullptr;
    if (input.index != kNowhere) check(api_, api_.KernelContext_GetInput(&run, input.index, &value));
    if (value == nullptr) continue;
    ONNXTensorElementDataType type{};
    const int64_t* shape = nullptr;
    size_t rank = 0;
    check(api_, api_.GetTensorElementTypeAndShapeDataReference(value, &type, &shape, &rank));
    DLTensor& tensor = input.tensor.dl;
    const auto same = [](int64_t a, int64_t b) { return a == b; };  // keeps this short loop from memcmp
    if (!planned_ || !std::equal(shape, shape + rank, input.shape.begin(), input.shape.end(), same)) {
      planned_ = false;
      input.shape.assign(shape, shape + rank);
      tensor = {nullptr, services_.device, static_cast<int32_t>(rank), kDtypes.dtype(type),
                input.shape.data()};
      input_list_[i] = &input.tensor;
    }
    check(api_, api_.GetTensorMutableData(const_cast<OrtValue*>(value), &tensor.data));
  }
}

void Runner::plan() {
  using Source = Output::Source;
  const DlopOp& op = node_.op_;
  std::vector<DlopShape> shapes;
  shapes.reserve(input_list_.size());
  for (const DlopTensor* input : input_list_) {
    shapes.push_back(input ? DlopShape{input->dl.shape, input->dl.ndim, input->dl.dtype}
                           : DlopShape{nullptr, -1});
  }
  const DlopInferred& inferred = call_->infer(shapes);
  outputs_.assign(inferred.num_outputs, {});
  output_list_.assign(inferred.num_outputs, nullptr);
  arguments_.outputs = output_list_.data();
  arguments_.num_outputs = inferred.num_outputs;
  arguments_.unwanted = 0;

  size_t shown = 0;
  const rules::Places places(rules::outputs_of(op), inferred.num_outputs);
  for (int i = 0; i < inferred.num_outputs; ++i) {
    const DlopParam& param = *op.outputs[places.index(i)];
    const DlopShape& shape = inferred.outputs[i];
    Output& output = outputs_[i];
    output.param = &param;
    output.index = rules::has(param, DLOP_PARAM_SAVED) ? kNowhere : shown++;
    const bool named = is_named(output, shape.ndim);
    if (shape.ndim < 0) continue;
    if (!named && (param.flags & (DLOP_PARAM_OPTIONAL | DLOP_PARAM_VARIADIC)) == DLOP_PARAM_OPTIONAL) {
      arguments_.unwanted |= uint64_t{1} << places.index(i);
    } else if (!named) {
      output.source = Source::kScratch;
    } else if (rules::has(param, DLOP_PARAM_DATA_DEPENDENT)) {
      output.source = Source::kGraphOnDemand;
    } else {
      output.source = Source::kGraph;
      output.shape.assign(shape.dims, shape.dims + shape.ndim);
      output.tensor = host::tensor({nullptr, services_.device, shape.ndim, shape.dtype, output.shape.data()});
      output_list_[i] = &output.tensor;
    }
  }
  written_.clear();
  for (const size_t position : written_positions(op, shapes.size())) {
    Output output{.param = &rules::param_at(rules::inputs_of(op), position, shapes.size()), .index = shown++};
    output.source = is_named(output, shapes[position].ndim) ? Source::kGraph : Source::kScratch;
    if (shapes[position].ndim >= 0) written_.push_back({position, output});
  }
  if (node_.outputs_.size() > shown)
    refuse(op, "it has {} outputs; the node has {}", shown, node_.outputs_.size());
}

// Refuses an output that cannot be as the graph has it. `rank` is -1 for an absent one.
bool Runner::is_named(const Output& output, int rank) const {
  const auto declared =
      output.index < node_.outputs_.size() ? node_.outputs_[output.index] : Node::Declared::kUnnamed;
  if (declared == Node::Declared::kScalar && rank > 0) {
    refuse(node_.op_,
           "'{}' has {} dimensions, but ONNX Runtime takes it to have none; declare the shapes of the "
           "node's inputs",
           output.param->name, rank);
  }
  if (declared != Node::Declared::kUnnamed && rank < 0) {
    refuse(node_.op_, "the node names the output '{}', which these inputs do not produce",
           output.param->name);
  }
  return declared != Node::Declared::kUnnamed;
}

// A node's inputs never change, so the op writes a copy, unless the output is the input's own buffer.
void Runner::copy_written(bool verify) {
  for (const auto& [position, output] : written_) {
    DLTensor& tensor = inputs_[position].tensor.dl;
    void* const to =
        output.source == Output::Source::kGraph ? graph_output(output, tensor, verify) : scratch(tensor);
    node_.copier_->copy(*services_.run, std::exchange(tensor.data, to), to, bytes_of(tensor));
  }
}

// ONNX Runtime allocates by the type in the graph, which may be a user's mistake or its own guess.
void* Runner::graph_output(const Output& output, const DLTensor& wanted, bool verify) {
  OrtValue* value = nullptr;
  check(api_, api_.KernelContext_GetOutput(services_.run, output.index, wanted.shape, wanted.ndim, &value));
  if (verify) {
    ONNXTensorElementDataType type{};
    const int64_t* shape = nullptr;
    size_t rank = 0;
    check(api_, api_.GetTensorElementTypeAndShapeDataReference(value, &type, &shape, &rank));
    if (type != kDtypes.code(wanted.dtype)) {
      refuse(node_.op_,
             "'{}' is {}, but ONNX Runtime takes it to be {}; declare the shapes of the node's inputs",
             output.param->name, name_of(wanted.dtype), name_of(kDtypes.dtype(type)));
    }
  }
  void* data = nullptr;
  check(api_, api_.GetTensorMutableData(value, &data));
  return data;
}

void* Runner::scratch(const DLTensor& wanted) {
  void*& memory = scratch_.emplace_back();
  check(api_, services_.borrow(bytes_of(wanted), &memory));
  return memory;
}

DlopStatus Runner::allocate(void* self, int32_t position, DlopPart /*part*/, DLTensor* tensor) {
  Runner& runner = *static_cast<Runner*>(self);
  try {
    const Output& output = runner.outputs_[position];
    tensor->data = output.source == Output::Source::kGraphOnDemand
                       ? runner.graph_output(output, *tensor, /*verify=*/true)
                       : runner.scratch(*tensor);
    return DLOP_OK;
  } catch (const std::exception&) {
    runner.allocation_failure_ = std::current_exception();
    return DLOP_FAILED;
  }
}

void Runner::free_scratch() noexcept {
  for (void* memory : scratch_) succeeded(api_, api_.AllocatorFree(services_.allocator, memory));
  scratch_.clear();
}

}  // namespace dlop::bridge::ort

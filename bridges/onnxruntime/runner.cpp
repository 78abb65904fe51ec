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

}  // namespace

Runner::Runner(Node& node)
    : node_(node),
      api_(node.api_),
      services_{api_, node.allocator_.get(), node.device_},
      call_(make_context(services_, node.threads_, node.key_, node.runners_++), node.op_,
            node.attributes_.all()),
      input_list_(node.inputs_.size()),
      arguments_{.struct_size = sizeof arguments_,
                 .inputs = input_list_.data(),
                 .num_inputs = static_cast<int32_t>(input_list_.size()),
                 .allocate = allocate,
                 .allocate_context = this} {
  for (const DlopTensor& tensor : node.inputs_) inputs_.push_back({tensor});
}

void Runner::run(OrtKernelContext& run) {
  services_.run = &run;
  read_inputs(run);
  const bool is_new = !std::exchange(planned_, false);
  if (is_new) plan();
  for (size_t i = 0; i < outputs_.size(); ++i) {
    DLTensor& tensor = outputs_[i].tensor.dl;
    if (outputs_[i].source == Output::Source::kGraph) tensor.data = graph_output(i, tensor, is_new);
  }
  planned_ = true;
  if (services_.device.device_type != kDLCPU) {
    check(api_, api_.KernelContext_GetGPUComputeStream(&run, &arguments_.stream));
  }

  DlopError* const error = dlop_run(call_.get(), &arguments_);
  if (!scratch_.empty()) free_scratch();
  if (error == nullptr) return;
  if (!allocation_failure_) host::check(error);
  dlop_error_free(error);
  std::rethrow_exception(std::exchange(allocation_failure_, nullptr));
}

// A node's inputs keep their dtypes and their presence, so only a new shape needs a new plan.
void Runner::read_inputs(OrtKernelContext& run) {
  for (size_t i = 0; i < inputs_.size(); ++i) {
    const OrtValue* value = nullptr;
    check(api_, api_.KernelContext_GetInput(&run, i, &value));
    if (value == nullptr) continue;
    Input& input = inputs_[i];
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
  const DlopInferred& inferred = call_.infer(shapes);
  outputs_.assign(inferred.num_outputs, {});
  output_list_.assign(inferred.num_outputs, nullptr);
  arguments_.outputs = output_list_.data();
  arguments_.num_outputs = inferred.num_outputs;
  arguments_.unwanted = 0;

  size_t shown = 0;
  for (int i = 0; i < inferred.num_outputs; ++i) {
    const DlopParam& param = rules::param_at(rules::outputs_of(op), i, inferred.num_outputs);
    const DlopShape& shape = inferred.outputs[i];
    Output& output = outputs_[i];
    output.index = rules::has(param, DLOP_PARAM_SAVED) ? SIZE_MAX : shown++;
    const auto declared =
        output.index < node_.outputs_.size() ? node_.outputs_[output.index] : Node::Declared::kUnnamed;
    const bool named = declared != Node::Declared::kUnnamed;
    if (declared == Node::Declared::kScalar && shape.ndim > 0) {
      refuse(op,
             "'{}' has {} dimensions, but ONNX Runtime takes it to have none; declare the shapes of the "
             "node's inputs",
             param.name, shape.ndim);
    }
    if (shape.ndim < 0) {
      if (named) refuse(op, "the node names the output '{}', which these inputs do not produce", param.name);
    } else if (!named && (param.flags & (DLOP_PARAM_OPTIONAL | DLOP_PARAM_VARIADIC)) == DLOP_PARAM_OPTIONAL) {
      arguments_.unwanted |= uint64_t{1} << i;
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
  if (node_.outputs_.size() > shown)
    refuse(op, "it has {} outputs; the node has {}", shown, node_.outputs_.size());
}

// ONNX Runtime allocates by the type in the graph, which may be a user's mistake or its own guess.
void* Runner::graph_output(size_t position, const DLTensor& wanted, bool verify) {
  OrtValue* value = nullptr;
  check(api_, api_.KernelContext_GetOutput(services_.run, outputs_[position].index, wanted.shape, wanted.ndim,
                                           &value));
  if (verify) {
    ONNXTensorElementDataType type{};
    const int64_t* shape = nullptr;
    size_t rank = 0;
    check(api_, api_.GetTensorElementTypeAndShapeDataReference(value, &type, &shape, &rank));
    if (type != kDtypes.code(wanted.dtype)) {
      const DlopOp& op = node_.op_;
      refuse(op, "'{}' is {}, but ONNX Runtime takes it to be {}; declare the shapes of the node's inputs",
             rules::param_at(rules::outputs_of(op), position, outputs_.size()).name, name_of(wanted.dtype),
             name_of(kDtypes.dtype(type)));
    }
  }
  void* data = nullptr;
  check(api_, api_.GetTensorMutableData(value, &data));
  return data;
}

DlopStatus Runner::allocate(void* self, int32_t output, DlopPart /*part*/, DLTensor* tensor) {
  Runner& runner = *static_cast<Runner*>(self);
  try {
    if (runner.outputs_[output].source == Output::Source::kGraphOnDemand) {
      tensor->data = runner.graph_output(output, *tensor, /*verify=*/true);
      return DLOP_OK;
    }
    size_t bytes = tensor->dtype.bits / 8;
    for (int dim = 0; dim < tensor->ndim; ++dim) bytes *= tensor->shape[dim];
    void*& memory = runner.scratch_.emplace_back();
    check(runner.api_, runner.services_.borrow(bytes, &memory));
    tensor->data = memory;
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

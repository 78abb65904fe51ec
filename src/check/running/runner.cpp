#include "check/running/runner.h"

#include <cfenv>
#include <limits>
#include <map>

#include "check/base/text.h"
#include "check/base/worker.h"
#include "check/running/services.h"

namespace dlop::impl::check {
namespace {

Device* chosen_device = nullptr;
bool out_of_range = false;

// The tensors of the run in progress, and the names of what it may allocate.
struct Allocator {
  GuardedTensors& tensors;
  std::function<std::string(int)> name;

  static DlopStatus allocate(void* self, int32_t output, DlopPart part, DLTensor* tensor) try {
    auto& allocator = *static_cast<Allocator*>(self);
    allocator.tensors.allocate(allocator.name(output), part, *tensor);
    return DLOP_OK;
  } catch (const std::exception&) {
    return DLOP_OUT_OF_MEMORY;
  }
};

template <typename Body>
void call_host(Body body) {
  heartbeat();
  try {
    std::feclearexcept(FE_OVERFLOW | FE_UNDERFLOW);
    body();
    out_of_range = std::fetestexcept(FE_OVERFLOW | FE_UNDERFLOW) != 0;
  } catch (const host::Error& error) {
    const Finding failure = finding(Kind::Failure, text("it fails: {}", error.what()));
    if (error.status() == DLOP_INVALID_ARGUMENT || error.status() == DLOP_UNSUPPORTED) throw Refusal{failure};
    throw Finding(failure);
  }
  check_float_mode();
  heartbeat();
}

void finish(Device& device) {
  if (const auto fault = device.finish()) found(Kind::Crash, text("the device faults: {}", *fault));
}

template <typename Body>
void capture(Device& device, Body body) {
  device.begin_capture();
  try {
    call_host(body);
  } catch (const Finding&) {
    device.end_capture();
    throw;
  }
  if (const auto fault = device.end_capture())
    found(Kind::UnsafeCapture, text("it spoils the capture: {}", *fault));
}

// Work that misses the stream, or the graph, runs too early: it sees zeros, and its results are overwritten.
template <typename Body>
void execute(GuardedTensors& tensors, Device* device, Timing timing, Body body) {
  if (device == nullptr) return call_host(body);
  timing == Timing::Settled ? tensors.upload() : tensors.upload_zeros();
  finish(*device);
  if (timing == Timing::Held) {
    device->hold();
    tensors.upload();
  }
  if (timing == Timing::Captured) {
    capture(*device, body);
    finish(*device);
    tensors.upload();
    device->replay();
  } else {
    call_host(body);
  }
  finish(*device);
  tensors.download();
}

void check_sparse(const Tensor& tensor) {
  const auto invalid = [&](const char* rule, const char* part, const Dims& list, size_t at) {
    found(Kind::InvalidSparse,
          text("the {} of '{}' must {}; got {}[{}] = {}", part, tensor.name, rule, part, at, list[at]));
  };
  const Dims& indptr = tensor.indptr;
  for (size_t i = 0; i < indptr.size(); ++i) {
    const bool ends_well = i + 1 < indptr.size() || indptr[i] == std::ssize(tensor.indices);
    if (ends_well && (i == 0 ? indptr[i] == 0 : indptr[i] >= indptr[i - 1])) continue;
    invalid(text("rise from 0 to its {} entries", tensor.indices.size()).c_str(), "indptr", indptr, i);
  }
  for (size_t i = 0; i < tensor.indices.size(); ++i) {
    const int64_t limit = tensor.shape[tensor.format == DLOP_FORMAT_CSR ? 1 : 0];
    if (tensor.indices[i] >= 0 && tensor.indices[i] < limit) continue;
    invalid(text("be in [0, {})", limit).c_str(), "indices", tensor.indices, i);
  }
}

Tensors read_outputs(const DlopResult& result, const Allocator& allocator) {
  Tensors outputs(result.num_outputs);
  for (int i = 0; i < result.num_outputs; ++i) {
    if (result.outputs[i] == nullptr) continue;
    outputs[i] = allocator.tensors.read(allocator.name(i), *result.outputs[i]);
    check_sparse(*outputs[i]);
  }
  return outputs;
}

std::vector<const DlopTensor*> add_inputs(GuardedTensors& tensors, const Tensors& inputs) {
  std::vector<const DlopTensor*> added;
  for (const auto& tensor : inputs) added.push_back(tensor ? &tensors.add_input(*tensor) : nullptr);
  return added;
}

DlopArguments arguments_of(const std::vector<const DlopTensor*>& inputs,
                           const std::vector<const DlopTensor*>& outputs) {
  return {sizeof(DlopArguments), inputs.data(), outputs.data(), static_cast<int32_t>(inputs.size()),
          static_cast<int32_t>(outputs.size())};
}

}  // namespace

void use_device(Device* device) { chosen_device = device; }
Device* device_in_use() { return chosen_device; }

bool left_the_range() { return out_of_range; }

void check_float_mode() {
  const volatile float tiny = std::numeric_limits<float>::denorm_min();
  if (tiny + tiny == 0)
    found(Kind::StaleState, "it leaves the processor flushing tiny floats to zero, as -ffast-math can");
  if (std::fegetround() != FE_TONEAREST) found(Kind::StaleState, "it leaves the rounding mode changed");
}

Arguments::Arguments(const Case& test, const Setup& setup, GuardedTensors& tensors) : key(test.key) {
  const Signature& signature = test.signature();
  const auto layout = [&](size_t at) { return setup.layouts.empty() ? Layout::Dense : setup.layouts[at]; };
  const auto in = [&](uint64_t mask, const TensorSpec& output) {
    return (mask >> (&output - signature.outputs.data()) & 1) != 0;
  };
  for (int i = 0; i < std::ssize(test.inputs); ++i) {
    const TensorSpec& spec = spec_at(signature.inputs, i, test.inputs.size());
    const bool written =
        spec.has(DLOP_PARAM_MUT) || std::ranges::any_of(signature.outputs, [&](auto& output) {
          return in(setup.reused, output) && test.input_at(output.alias) == i;
        });
    DlopTensor* tensor =
        test.inputs[i] ? &tensors.add_input(*test.inputs[i], {layout(i), &spec}, written) : nullptr;
    inputs.push_back(tensor);
    if (tensor == nullptr || written || setup.identity == 0) continue;
    tensor->flags |= DLOP_TENSOR_VOUCHED;
    tensor->identity = setup.identity + i;
    tensor->version = setup.version;
  }
  for (int i = 0; i < std::ssize(test.outputs); ++i) {
    const TensorSpec& spec = spec_at(signature.outputs, i, test.outputs.size());
    const auto& shape = test.outputs[i];
    const bool hosts =
        spec.format != DLOP_FORMAT_DENSE || spec.has(DLOP_PARAM_DATA_DEPENDENT | DLOP_PARAM_VIEWS);
    if (!shape || hosts || in(setup.unwanted, spec)) {
      outputs.push_back(nullptr);
    } else if (in(setup.reused, spec)) {
      outputs.push_back(
          &tensors.add_alias(*inputs[test.input_at(spec.alias)], shape->dtype, shape->dims, spec));
    } else {
      outputs.push_back(&tensors.add_output(name_at(signature.outputs, i, test.outputs.size()), shape->dtype,
                                            shape->dims, {layout(inputs.size() + i), &spec}));
    }
  }
  if (setup.timing == Timing::Captured) {
    Tensor words{"its random key", {kDLUInt, 64, 1}, {2}};
    const uint64_t values[] = {key.seed, key.offset};
    words.bytes.assign(reinterpret_cast<const char*>(values),
                       reinterpret_cast<const char*>(std::end(values)));
    key = {~key.seed, 0, key.first, static_cast<uint64_t*>(tensors.add_input(words).dl.data)};
  }
  raw = arguments_of(inputs, outputs);
  raw.unwanted = setup.unwanted;
  raw.random = &key;
}

void Runner::bind(const Case& test) {
  const AttrList attrs(test.signature(), test.call.attrs);
  if (call_) return call_->rebind(attrs.get());
  call_.emplace(checking_context(), test.checked->op, attrs.get());
}

Tensors Runner::run(const Case& test, const Setup& setup) {
  const Signature& signature = test.signature();
  Device* const device = setup.prefer_cpu && runs_on(test.checked->op, kDLCPU) ? nullptr : chosen_device;
  bind(test);
  GuardedTensors tensors(device, setup.edge, setup.output_fill, setup.extent);
  const ServiceScope services(tensors, setup.workspace_fill, setup.threads, setup.turns, setup.pause_after);
  Allocator allocator{tensors,
                      [&](int output) { return name_at(signature.outputs, output, test.outputs.size()); }};
  Arguments arguments(test, setup, tensors);
  arguments.raw.allocate = Allocator::allocate;
  arguments.raw.allocate_context = &allocator;
  arguments.raw.stream = device != nullptr ? device->stream() : nullptr;
  execute(tensors, device, setup.timing, [&] { call_->run(arguments.raw); });

  Tensors results = read_outputs(call_->result(), allocator);
  for (int i = 0; i < std::ssize(test.inputs); ++i) {
    auto& result = results.emplace_back();
    if (!test.inputs[i] || !spec_at(signature.inputs, i, test.inputs.size()).has(DLOP_PARAM_MUT)) continue;
    result = tensors.read(test.inputs[i]->name, *arguments.inputs[i]);
  }
  tensors.check_untouched();
  return results;
}

void run_placed(const Case& test, const std::vector<const DlopTensor*>& inputs,
                const std::vector<const DlopTensor*>& outputs) {
  DlopArguments arguments = arguments_of(inputs, outputs);
  arguments.random = &test.key;
  const AttrList attrs(test.signature(), test.call.attrs);
  call_host([&] { host::BoundCall(checking_context(), test.checked->op, attrs.get()).run(arguments); });
}

Tensors run(const Case& test, const Setup& setup) {
  if (has_state(test.checked->op)) return Runner().run(test, setup);
  // These keep the helpers' plans, which take longer to make than to run. They are never destroyed, since a
  // device may be gone by the time the process ends.
  static auto& runners = *new std::map<const Op*, Runner>;
  return runners[&test.checked->op].run(test, setup);
}

Tensors Runner::run_backward(const Case& forward, const Tensors& results, const Tensors& gradients,
                             uint64_t unwanted) {
  const auto& specs = forward.signature().inputs;
  bind(forward);
  GuardedTensors tensors(chosen_device, Edge::End, 0xff);
  const ServiceScope services(tensors, 0xff, 1);
  Allocator allocator{tensors,
                      [&](int input) { return "grad_" + name_at(specs, input, forward.inputs.size()); }};
  const auto inputs = add_inputs(tensors, forward.inputs);
  const auto outputs = add_inputs(tensors, results);
  const auto given = add_inputs(tensors, gradients);
  DlopArguments saved = arguments_of(inputs, outputs);
  saved.random = &forward.key;
  DlopArguments wanted = arguments_of(given, {});
  wanted.unwanted = unwanted;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (forward.inputs[i] && !is_float(forward.inputs[i]->dtype))
      wanted.unwanted |= uint64_t{1} << places_of(specs, inputs.size()).index(i);
  }
  wanted.allocate = Allocator::allocate;
  wanted.allocate_context = &allocator;
  wanted.stream = chosen_device != nullptr ? chosen_device->stream() : nullptr;
  execute(tensors, chosen_device, Timing::Settled, [&] { call_->run_backward(saved, wanted); });
  Tensors computed = read_outputs(call_->result(), allocator);
  tensors.check_untouched();
  return computed;
}

}  // namespace dlop::impl::check

#include "harness.h"

#include <dlop/plugin/tangent.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>

#include "base/error.h"
#include "rules/layout.h"

namespace {

namespace rules = dlop::rules;

constexpr int64_t kLargestBlock = 1 << 14;

void probe_tensor(const DLTensor& tensor, bool strided, bool written) {
  const int64_t count = *count_up_to(tensor, INT64_MAX);
  if (count == 0) return;
  const int bytes = tensor.dtype.bits / 8;
  const int alignment = tensor.dtype.code == kDLComplex ? bytes / 2 : bytes;
  expect(tensor.data != nullptr && reinterpret_cast<uintptr_t>(tensor.data) % alignment == 0);
  if (ProbeLibrary::dry) return;
  for (int64_t i = count - 1; i >= 0; i = std::min<int64_t>(i, 32) - 1) {
    volatile char* element = address_of(tensor, i);
    expect(strided || element == static_cast<char*>(tensor.data) + i * bytes);
    for (const int at : {0, bytes - 1}) {
      [[maybe_unused]] const char read = element[at];
      if (written) element[at] = 1;
    }
  }
}

DlopStatus probe(const DlopCall* call) {
  const DlopOp& op = **static_cast<const DlopOp**>(call->context);
  expect(call->num_attrs == op.num_attrs);
  for (int i = 0; i < call->num_inputs + call->num_outputs; ++i) {
    const int output = i - call->num_inputs;
    const DlopTensor* tensor = output < 0 ? call->inputs[i] : call->outputs[output];
    const DlopParam& param = output < 0 ? rules::param_at(rules::inputs_of(op), i, call->num_inputs)
                                        : rules::param_at(rules::outputs_of(op), output, call->num_outputs);
    expect(tensor != nullptr || (param.flags & DLOP_PARAM_OPTIONAL) != 0);
    if (tensor == nullptr || (param.flags & DLOP_PARAM_VIEWS) != 0) continue;
    const bool dense = tensor->format == DLOP_FORMAT_DENSE;
    if (output >= 0 && (!dense || (param.flags & DLOP_PARAM_DATA_DEPENDENT) != 0)) {
      const DlopStatus status = call->resource->allocate_output(call->resource, output, 1, 32);
      if (status != DLOP_OK) return status;
    }
    const bool written = output >= 0 || (param.flags & DLOP_PARAM_MUT) != 0;
    const auto& signature = *static_cast<const dlop::impl::Op&>(op).parsed;
    const auto& spec = output < 0 ? spec_at(signature.inputs, i, call->num_inputs)
                                  : spec_at(signature.outputs, output, call->num_outputs);
    // One that is dense in a declared order is row-major once its dimensions are put in that order.
    const DLTensor& values = dense ? tensor->dl : *tensor->values;
    expect(values.byte_offset == 0 && values.strides != nullptr);
    dlop::impl::View view(values);
    rules::Order::declared(spec, view.ndim).permute(view);
    probe_tensor(view, dense && spec.order.empty() && (op.flags & DLOP_OP_STRIDED) != 0, written);
  }
  return DLOP_OK;
}

std::string name_in(const std::string& signature) { return signature.substr(0, signature.find('(')); }

// The lists and strings that attributes point to.
struct AttrStore {
  std::deque<std::vector<int64_t>> ints;
  std::deque<std::vector<double>> floats;
  std::deque<std::vector<const char*>> strings;
};

DlopAttr choose_attr(const DlopAttrParam& param, Choices& choices, AttrStore& store) {
  const auto integer = [&] { return choices.mostly(choices.among<int64_t>({1, 0, 2, -1, 3, -2})); };
  const auto real = [&] { return choices.rarely() ? std::bit_cast<double>(choices.bits()) : 0.5; };
  const auto text = [&] { return choices.mostly(choices.among({"a", "", "sum", "{}%s\"\\\xff"})); };
  DlopAttr attr{choices.rarely() ? text() : param.name, choices.rarely() ? choices.below(12) : param.type};
  if ((param.flags & DLOP_ATTR_PARAM_OPTIONAL) != 0 && choices.below(2) == 1) attr.type = 0;
  const auto list = [&](auto& lists, auto item) {
    auto& items = lists.emplace_back(choices.among({2, 1, 0, 3, 33}));
    std::ranges::generate(items, item);
    attr.count = static_cast<int32_t>(items.size());
    if (choices.rarely()) attr.count = choices.among({-1, INT32_MIN, INT32_MAX, (1 << 20) + 1});
    return choices.mostly(items.data());
  };
  switch (attr.type) {
    case DLOP_ATTR_FLOAT:
      attr.as.f = real();
      break;
    case DLOP_ATTR_STRING:
      attr.as.string = text();
      break;
    case DLOP_ATTR_DTYPE:
      attr.as.dtype = choices.dtype({{{kDLFloat, 32, 1}, {kDLFloat, 16, 1}}});
      break;
    case DLOP_ATTR_INTS:
    case DLOP_ATTR_BOOLS:
      attr.as.ints = list(store.ints, integer);
      break;
    case DLOP_ATTR_FLOATS:
      attr.as.floats = list(store.floats, real);
      break;
    case DLOP_ATTR_STRINGS:
      attr.as.strings = list(store.strings, text);
      break;
    default:
      attr.as.i = integer();
  }
  return attr;
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  fuzz({data, size});
  return 0;
}

void expect(bool holds, std::source_location place) {
  if (holds) return;
  std::fprintf(stderr, "%s:%u: an expectation failed\n", place.file_name(), place.line());
  std::abort();
}

std::optional<std::string> refusal(DlopError* error) {
  if (error == nullptr) return std::nullopt;
  std::string message = dlop_error_message(error);
  // Any other DLOP_FAILED is an exception of the standard library's that the host did not foresee.
  expect(dlop_error_status(error) != DLOP_FAILED || message.find(": its ") != std::string::npos);
  expect(dlop_error_status(error) != DLOP_OK && !message.empty());
  dlop_error_free(error);
  return message;
}

std::unique_ptr<dlop::impl::Library> load_entry(const std::function<DlopStatus(DlopRegistrar*)>& entry) {
  static const std::function<DlopStatus(DlopRegistrar*)>* current = nullptr;
  current = &entry;
  try {
    return std::make_unique<dlop::impl::Library>("", [](DlopRegistrar* self) { return (*current)(self); });
  } catch (const dlop::impl::Error& error) {
    expect(error.status() == DLOP_INVALID_ARGUMENT);
    return nullptr;
  }
}

ProbeLibrary::ProbeLibrary(const std::vector<std::string>& signatures, uint32_t flags)
    : forms_(signatures.size()) {
  library_ = load_entry([&](DlopRegistrar* registrar) {
    const DlopLibraryDef library{.struct_size = sizeof library, .abi_needed = 1, .name = "probe"};
    DlopStatus status = registrar->define_library(registrar, &library);
    for (size_t i = 0; i < signatures.size() && status == DLOP_OK; ++i) {
      const std::string backward = name_in(signatures[i]) + "_backward";
      const bool has_backward = std::ranges::count(signatures, backward, name_in) > 0;
      const std::string tangent = name_in(signatures[i]) + "_tangent";
      const DlopExtension extension{DLOP_TANGENT, DLOP_TANGENT_VERSION, tangent.c_str()};
      const DlopKernel kernel{sizeof kernel, kDLCPU, probe, &forms_[i]};
      const DlopOpDef op{sizeof op,
                         signatures[i].c_str(),
                         nullptr,
                         &kernel,
                         1,
                         flags,
                         has_backward ? backward.c_str() : nullptr,
                         nullptr,
                         nullptr,
                         0,
                         std::ranges::count(signatures, tangent, name_in) > 0,
                         &extension};
      status = registrar->define_op(registrar, &op);
    }
    return status;
  });
  for (const DlopOp* form : ops()) {
    for (; form != nullptr; form = form->next_form) {
      const auto same = [&](const std::string& text) {
        return std::strcmp(text.c_str(), form->signature) == 0;
      };
      forms_[std::ranges::find_if(signatures, same) - signatures.begin()] = form;
    }
  }
}

std::span<const DlopOp* const> ProbeLibrary::ops() const {
  if (!library_) return {};
  return {library_->ops, static_cast<size_t>(library_->num_ops)};
}

DlopContext* small_context() {
  static DlopContext* const context = [] {
    const DlopServices services{
        .struct_size = sizeof services,
        .allocate = [](void*, DLDevice, void*, size_t bytes, void** memory) -> DlopStatus {
          if (ProbeLibrary::dry || bytes > kLargestBlock) return DLOP_OUT_OF_MEMORY;
          *memory = std::aligned_alloc(64, bytes);
          return DLOP_OK;
        },
        .release = [](void*, DLDevice, void*, void* memory) -> DlopStatus {
          std::free(memory);
          return DLOP_OK;
        }};
    DlopContext* made = nullptr;
    expect(!refusal(dlop_context_create(&services, &made)));
    expect(!refusal(dlop_context_set(made, DLOP_SETTING_THREADS, 1)));
    return made;
  }();
  return context;
}

Call bind(const DlopOp& op, Choices& choices) {
  AttrStore store;
  std::vector<DlopAttr> attrs;
  for (const DlopAttrParam* param : std::span(op.attrs, op.num_attrs)) {
    if (choices.rarely() || (param->default_value != nullptr && choices.below(2) == 0)) continue;
    attrs.push_back(choose_attr(*param, choices, store));
  }
  DlopBoundCall* call = nullptr;
  const bool refused =
      refusal(dlop_bind(small_context(), &op, attrs.data(), static_cast<int32_t>(attrs.size()), &call))
          .has_value();
  expect(refused == (call == nullptr));
  if (!refused) expect(!refusal(dlop_allow_any_order(call, choices.below(2))));
  return {call, dlop_bound_call_free};
}

void Outputs::serve(DlopArguments& arguments) {
  arguments.allocate_context = this;
  arguments.allocate = [](void* self, int32_t, DlopPart, DLTensor* tensor) -> DlopStatus {
    const auto count = count_up_to(*tensor, kLargestBlock / 16);
    if (!count) return DLOP_OUT_OF_MEMORY;
    tensor->data = static_cast<Outputs*>(self)->buffers_.emplace_back(*count * tensor->dtype.bits / 8).data();
    return DLOP_OK;
  };
}

std::optional<int64_t> count_up_to(const DLTensor& tensor, int64_t most) {
  const std::span shape(tensor.shape, tensor.ndim);
  if (std::ranges::count(shape, 0) > 0) return 0;
  int64_t count = 1;
  for (const int64_t size : shape) {
    if (__builtin_mul_overflow(count, size, &count) || count > most) return std::nullopt;
  }
  return count;
}

char* address_of(const DLTensor& tensor, int64_t index) {
  int64_t offset = tensor.strides == nullptr ? index : 0;
  for (int i = tensor.ndim - 1; i >= 0 && tensor.strides != nullptr; index /= tensor.shape[i--]) {
    offset += index % tensor.shape[i] * tensor.strides[i];
  }
  return static_cast<char*>(tensor.data) + tensor.byte_offset + offset * (tensor.dtype.bits / 8);
}

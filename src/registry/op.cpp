#include "registry/op.h"

#include <dlop/plugin/tangent.h>

#include "base/dtype.h"
#include "base/error.h"
#include "base/sized.h"

namespace dlop::impl {
namespace {

constexpr int32_t kMaxListed = 1024;  // kernels of an op, or extensions
constexpr uint32_t kKnownFlags = DLOP_OP_STRIDED | DLOP_OP_SYNCHRONIZES;

void check_list(const void* items, int32_t count, const char* what) {
  if (count < 0 || count > kMaxListed) refuse("there may be 0 to {} {}; got {}", kMaxListed, what, count);
  if (count > 0 && items == nullptr) refuse("its list of {} {} is null", count, what);
}

int32_t fixed_rank(const TensorSpec& spec) {
  const bool varies =
      spec.shape_by_callback || std::ranges::any_of(spec.dims, [](auto& dim) { return dim.is_group(); });
  return varies ? -1 : static_cast<int32_t>(spec.dims.size()) - spec.has(DLOP_PARAM_BATCHED);
}

bool same_params(const Signature& a, const Signature& b) {
  const auto same_tensor = [](const TensorSpec& x, const TensorSpec& y) {
    constexpr uint32_t kSeenByCallers =
        DLOP_PARAM_OPTIONAL | DLOP_PARAM_VARIADIC | DLOP_PARAM_MUT | DLOP_PARAM_SAVED | DLOP_PARAM_COUNTED;
    return x.name == y.name && ((x.flags ^ y.flags) & kSeenByCallers) == 0;
  };
  const auto same_attr = [](const AttrSpec& x, const AttrSpec& y) {
    return x.name == y.name && x.type == y.type &&
           x.has(DLOP_ATTR_PARAM_OPTIONAL) == y.has(DLOP_ATTR_PARAM_OPTIONAL) &&
           x.default_value.has_value() == y.default_value.has_value() &&
           (!x.default_value || x.default_value->holds(y.default_value->get()));
  };
  return std::ranges::equal(a.inputs, b.inputs, same_tensor) &&
         std::ranges::equal(a.outputs, b.outputs, same_tensor) &&
         std::ranges::equal(a.attrs, b.attrs, same_attr);
}

}  // namespace

Extensions::Extensions(const DlopExtension* given, int32_t count) {
  check_list(given, count, "extensions");
  for (const DlopExtension& extension : std::span(given, count)) {
    if (extension.name == nullptr) refuse("an extension's name is null");
    list_.push_back({names_.emplace_back(extension.name).c_str(), extension.version, extension.data});
  }
}

Op::Op(const DlopLibrary& owner, const DlopOpDef& definition, std::shared_ptr<const Generated> derived)
    : DlopOp{sizeof(DlopOp)},
      parsed(parse_signature(definition.signature)),
      backward_name(definition.backward ? definition.backward : ""),
      infer(definition.infer),
      infer_context(definition.infer_context),
      generated(std::move(derived)),
      doc_(definition.doc ? definition.doc : ""),
      extensions_(definition.extensions, definition.num_extensions) {
  name = parsed->name.c_str();
  signature = parsed->text.c_str();
  doc = doc_.c_str();
  library = &owner;
  extensions = extensions_.all().data();
  num_extensions = definition.num_extensions;
  draws = definition.draws;
  flags = definition.flags;
  try {
    if (draws < 0 || draws > kMaxDraws) refuse("its draws must be 0 to {}; got {}", kMaxDraws, draws);
    if ((flags & ~kKnownFlags) != 0)
      refuse("it has flags that this host does not know: {:#x}", flags & ~kKnownFlags);
    if (draws > 0 && !parsed->shards.empty())
      refuse("it draws random numbers, so it cannot have a 'shard' clause; it shards along '...' alone");
    if (parsed->needs_callback() && infer == nullptr)
      refuse("its signature has a '?', but it has no inference callback");
    for (const char* given : extensions_named<char>(DLOP_TANGENT, DLOP_TANGENT_VERSION)) {
      if (given == nullptr) refuse("the name of its tangent op is null");
      tangent_name = given;
    }
    if (!generated) generated = find_generated(*parsed, extensions_.all());
    copy_kernels(definition);
    elementwise = find_elementwise(*parsed, extensions_.all());
    fusions = find_fusions(extensions_.all());
  } catch (const Error&) {
    rethrow_about(name);
  }
  describe_params();
}

void Op::copy_kernels(const DlopOpDef& definition) {
  check_list(definition.kernels, definition.num_kernels, "kernels");
  for (int32_t i = 0; i < definition.num_kernels; ++i) {
    const size_t stride = definition.kernels->struct_size;
    if (stride < offsetof(DlopKernel, context) || stride % alignof(DlopKernel) != 0) {
      refuse("a kernel's struct_size must be sizeof(DlopKernel); got {}", stride);
    }
    const DlopKernel kernel = read_sized(
        reinterpret_cast<const DlopKernel*>(reinterpret_cast<const char*>(definition.kernels) + i * stride));
    if (kernel.compute == nullptr) refuse("kernel {} has no compute function", i);
    if ((kernel.create_state == nullptr) != (kernel.destroy_state == nullptr)) {
      refuse("kernel {} must have both create_state and destroy_state, or neither", i);
    }
    if (std::ranges::find(device_types_, kernel.device_type) != device_types_.end()) {
      refuse("it has two kernels for {}",
             kernel.device_type == DLOP_ANY_DEVICE ? "any device" : device_type_name(kernel.device_type));
    }
    kernels_.push_back(kernel);
    device_types_.push_back(kernel.device_type);
  }
  if (generated) {
    flags |= generated->flags();
    kernels_.push_back(generated->kernel());
    device_types_.push_back(DLOP_ANY_DEVICE);
  }
  if (kernels_.empty()) {
    if (parsed->outputs.empty() ||
        std::ranges::any_of(parsed->inputs, [](auto& x) { return x.has(DLOP_PARAM_MUT); }) ||
        !std::ranges::all_of(parsed->outputs, [](auto& y) { return y.has(DLOP_PARAM_VIEWS); })) {
      refuse("it has no kernel");
    }
    device_types_.push_back(DLOP_ANY_DEVICE);
  }
  device_types = device_types_.data();
  num_device_types = static_cast<int32_t>(device_types_.size());
}

void Op::describe_params() {
  for (const auto* specs : {&parsed->inputs, &parsed->outputs}) {
    for (const TensorSpec& spec : *specs) {
      std::span<const DLDataType> dtypes(&spec.dtype, 1);
      if (spec.dtype_by_callback) dtypes = all_dtypes();
      if (spec.type_variable >= 0) dtypes = parsed->type_variables[spec.type_variable].allowed;
      params_.push_back({sizeof(DlopParam), spec.name.c_str(),
                         type_texts_.emplace_back(spec.type_text).c_str(), spec.format, spec.flags,
                         spec.alias, fixed_rank(spec), spec.type_variable,
                         static_cast<int32_t>(dtypes.size()), dtypes.data(), spec.wanted_for});
    }
  }
  for (const AttrSpec& attr : parsed->attrs) {
    attr_params_.push_back({sizeof(DlopAttrParam), attr.name.c_str(), attr.type,
                            attr.default_value ? &attr.default_value->get() : nullptr, attr.flags});
  }
  for (const DlopParam& param : params_) param_list_.push_back(&param);
  for (const DlopAttrParam& param : attr_params_) attr_list_.push_back(&param);
  num_inputs = static_cast<int32_t>(parsed->inputs.size());
  num_outputs = static_cast<int32_t>(parsed->outputs.size());
  num_attrs = static_cast<int32_t>(parsed->attrs.size());
  inputs = param_list_.data();
  outputs = param_list_.data() + num_inputs;
  attrs = attr_list_.data();
}

void Op::add_form(Op& form) {
  for (const Op* other = this; other != nullptr; other = other->next()) {
    if (std::ranges::equal(other->parsed->inputs, form.parsed->inputs, {}, &TensorSpec::format,
                           &TensorSpec::format)) {
      refuse("{}: it is defined twice; forms of one op must differ in which inputs are sparse", name);
    }
  }
  if (!same_params(*parsed, *form.parsed)) {
    refuse("{}: its forms must have the same inputs, outputs and attributes; got\n  {}\n  {}", name,
           signature, form.signature);
  }
  if (form.draws != draws)
    refuse("{}: its forms must declare the same draws; got {} and {}", name, draws, form.draws);
  Op& last = later_forms_.empty() ? *this : *later_forms_.back();
  later_forms_.push_back(&form);
  last.next_form = &form;
}

void Op::wire(const Op& op, Mode mode) {
  const bool is_backward = mode == Mode::Backward;
  const Wires& wires = (is_backward ? backward_wires_ : tangent_wires_) =
      wire_by_name(*parsed, *op.parsed, mode);
  if (op.draws > draws) {
    refuse("{}: its {} '{}' replays {} draws, but it makes {}", name, is_backward ? "backward" : "tangent op",
           op.name, op.draws, draws);
  }
  (is_backward ? backward : tangent) = &op;
  (is_backward ? backward_inputs : tangent_inputs) = wires.inputs.data();
  (is_backward ? backward_outputs : tangent_outputs) = wires.outputs.data();
}

const DlopKernel* Op::kernel_for(int32_t device_type) const {
  auto found = std::ranges::find(kernels_, device_type, &DlopKernel::device_type);
  if (found == kernels_.end()) found = std::ranges::find(kernels_, DLOP_ANY_DEVICE, &DlopKernel::device_type);
  return found == kernels_.end() ? nullptr : &*found;
}

}  // namespace dlop::impl

#include "registry/generated.h"

#include <fmt/format.h>

#include "base/dtype.h"
#include "base/error.h"
#include "base/sized.h"
#include "expr/elementwise.h"
#include "registry/bindings.h"
#include "registry/elementwise.h"
#include "registry/extensions.h"

namespace dlop::impl {
namespace {

constexpr int32_t kMaxPasses = 1024;

DlopStatus run_body(const DlopCall* call) {
  using Run = DlopStatus (*)(const DlopCall*);
  return (*static_cast<const Run*>(call->resource->extension(call->resource, kBodyService, 1)))(call);
}

expr::Tensor tensor_of(const Signature& signature, const TensorSpec& spec, uint32_t allowed_flags) {
  const bool is_batched = spec.has(DLOP_PARAM_BATCHED);
  const auto rest = std::span(spec.dims).subspan(is_batched ? 1 : 0);
  const auto is_size = [](const DimSpec& dim) {
    return (dim.kind == DimSpec::Kind::Size || dim.kind == DimSpec::Kind::Computed) && dim.axis < 0;
  };
  if (spec.format != DLOP_FORMAT_DENSE || (spec.flags & ~(allowed_flags | DLOP_PARAM_BATCHED)) != 0 ||
      spec.dtype_by_callback || spec.shape_by_callback || rest.size() > 1 ||
      !std::ranges::all_of(rest, is_size)) {
    refuse("'{}' must be a plain row or scalar, such as T[..., D], T[D] or T[...]; got {}", spec.name,
           spec.type_text);
  }
  std::span<const DLDataType> dtypes(&spec.dtype, 1);
  if (spec.type_variable >= 0) dtypes = signature.type_variables[spec.type_variable].allowed;
  const auto is_whole = [](DLDataType each) {
    return each.code == kDLInt || each.code == kDLUInt || each.code == kDLBool;
  };
  const bool has_floats = std::ranges::all_of(dtypes, is_float);
  if (!has_floats && !std::ranges::all_of(dtypes, is_whole)) {
    refuse("'{}' must take only f16, bf16, f32 and f64, or only integers and bools; it takes {}{}", spec.name,
           describe(dtypes),
           spec.type_variable < 0
               ? ""
               : fmt::format(". Choose some, as in 'where {}: f32 | bf16'", spec.dtype_text));
  }
  if (spec.has(DLOP_PARAM_SUMMED) && !has_floats) refuse("'{}' is summed, so it must be a float", spec.name);
  return {spec.name, is_batched, !rest.empty(), has_floats, spec.has(DLOP_PARAM_SUMMED)};
}

// Sets of values for the size variables. They differ, and each in turn is far greater than the rest, since a
// body may take as many elements of one row as another has.
std::vector<std::vector<int64_t>> sample_sizes(int64_t count) {
  std::vector<std::vector<int64_t>> samples;
  for (int64_t greatest = -1; greatest < count; ++greatest) {
    for (const int64_t base : {48, 35, 64, 105 << 16}) {
      std::vector<int64_t>& sizes = samples.emplace_back();
      for (int64_t i = 0; i < count; ++i) sizes.push_back(base * (i == greatest ? 16 * count : i + 1));
    }
  }
  return samples;
}

// Each tensor's length for these sizes; empty if the signature forbids them.
std::vector<int64_t> sample_lengths(const Signature& signature, const DlopAttr* attrs,
                                    std::span<const int64_t> sizes) try {
  Bindings bindings;
  bindings.reset(signature, attrs, 0, signature.inputs.size());
  for (int i = 0; i < std::ssize(signature.variables); ++i) bindings[{.index = i}] = {0, {sizes[i]}};
  bindings.check_constraints();
  std::vector<int64_t> lengths;
  for (const auto* specs : {&signature.inputs, &signature.outputs}) {
    for (const TensorSpec& spec : *specs) {
      const DimSpec* dim = spec.dims.empty() ? nullptr : &spec.dims.back();
      lengths.push_back(dim == nullptr || dim->kind == DimSpec::Kind::Batch ? 0
                        : dim->kind == DimSpec::Kind::Size                  ? bindings.list(dim->reference)[0]
                                                                            : bindings.evaluate(dim->expr));
      if (lengths.back() < 0) return {};
    }
  }
  return lengths;
} catch (const Error&) {
  return {};
}

}  // namespace

DlopKernel Generated::kernel() const {
  return {sizeof(DlopKernel), DLOP_ANY_DEVICE, run_body, const_cast<Generated*>(this)};
}

uint32_t Generated::flags() const {
  return DLOP_OP_STRIDED | (body.checks_data() ? DLOP_OP_SYNCHRONIZES : 0);
}

BodyTensors::BodyTensors(const Signature& signature) {
  for (const TensorSpec& spec : signature.inputs) inputs.push_back(tensor_of(signature, spec, 0));
  for (const TensorSpec& spec : signature.outputs)
    outputs.push_back(tensor_of(signature, spec, DLOP_PARAM_SUMMED));
  if (inputs.empty() || outputs.empty()) refuse("it must have an input and an output");
  if (inputs.size() + outputs.size() > kMaxParams)
    refuse("it may have {} inputs and outputs together", kMaxParams);
  const bool has_batch = std::ranges::any_of(inputs, &expr::Tensor::is_batched);
  for (const expr::Tensor& output : outputs) {
    if (has_batch && !output.is_batched && !output.is_summed)
      refuse("'{}' must have '...', as an input has, or be summed", output.name);
  }
  for (const auto* tensors : {&inputs, &outputs}) {
    for (const expr::Tensor& tensor : *tensors) {
      const std::string name = "grad_" + tensor.name;
      const auto has_it = [&](const auto& each) { return each.name == name; };
      if (tensor.is_float && std::ranges::any_of(outputs, &expr::Tensor::is_float) &&
          (std::ranges::any_of(inputs, has_it) || std::ranges::any_of(signature.attrs, has_it))) {
        refuse("'{}' needs another name, since the backward gives that one to the gradient of '{}'", name,
               tensor.name);
      }
    }
  }
  check_numbers(signature);
}

std::optional<expr::Misfit> find_disagreement(const Signature& signature, const expr::Body& body) {
  std::optional<expr::Misfit> first;
  for (const std::vector<int64_t>& sizes : sample_sizes(std::ssize(signature.variables))) {
    std::vector<DlopAttr> attrs;
    std::vector<double> numbers, values;
    for (const AttrSpec& spec : signature.attrs) {
      DlopAttr sample{.type = spec.type};
      spec.type == DLOP_ATTR_FLOAT ? void(sample.as.f = 0.5)
                                   : void(sample.as.i = spec.type == DLOP_ATTR_INT ? 2 : 1);
      numbers.push_back(
          number_of(attrs.emplace_back(spec.default_value ? spec.default_value->get() : sample)));
    }
    const std::vector<int64_t> lengths = sample_lengths(signature, attrs.data(), sizes);
    if (lengths.empty()) continue;
    std::optional<expr::Misfit> misfit = expr::find_sizes(body, lengths, numbers, values);
    if (!misfit) return std::nullopt;
    for (size_t i = 0; i < sizes.size(); ++i)
      misfit->why +=
          fmt::format("{} {} = {}", i == 0 ? ", when" : " and", signature.variables[i].name, sizes[i]);
    if (!first) first = misfit;
  }
  return first;
}

std::shared_ptr<const Generated> find_generated(const Signature& signature,
                                                std::span<const DlopExtension> extensions) {
  const auto found = find_extensions<DlopBody>(extensions, DLOP_BODY, DLOP_BODY_VERSION);
  if (found.empty()) return nullptr;
  if (found[0] == nullptr) refuse("its body is null");
  const DlopBody given = read_sized(found[0]);
  BodyTensors tensors(signature);
  auto made = std::make_shared<Generated>(
      expr::read_body(given, tensors.inputs, tensors.outputs, static_cast<int32_t>(signature.attrs.size())));
  if (const auto misfit = find_disagreement(signature, made->body)) refuse("{}", misfit->why);

  if (given.num_passes < 0 || given.num_passes > kMaxPasses ||
      (given.num_passes > 0 && given.passes == nullptr))
    refuse("its body must have 0 to {} passes", kMaxPasses);
  for (const DlopPass* each : std::span(given.passes, given.num_passes)) {
    const DlopPass& pass = made->passes.emplace_back(each != nullptr ? read_sized(each) : DlopPass{});
    if (pass.uses == nullptr || pass.loop_bf16 == nullptr)
      refuse("each pass of its body must have uses and both loops");
    expr::validated(pass.function);
  }
  return made;
}

}  // namespace dlop::impl

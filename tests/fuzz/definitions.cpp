#include "definitions.h"

#include <dlop/plugin/tangent.h>

#include <cstring>
#include <deque>

#include "harness.h"

namespace {

// Structs as a plugin with another version of the header lays them out, each in memory that ends with it.
class Sized {
 public:
  template <typename Struct>
  const Struct* lay_out(Choices& choices, std::vector<Struct> items) {
    const size_t size = choices.below(4) == 1 ? 8 * choices.below(16) : sizeof(Struct);
    const size_t stride = std::max(size, sizeof(size_t));
    std::vector<char>& bytes = blocks_.emplace_back(stride * items.size());
    for (size_t i = 0; i < items.size(); ++i) {
      items[i].struct_size = size;
      std::memcpy(&bytes[i * stride], &items[i], std::min(stride, sizeof(Struct)));
    }
    return choices.mostly(reinterpret_cast<const Struct*>(bytes.data()));
  }

 private:
  std::deque<std::vector<char>> blocks_;
};

int32_t claimed(Choices& choices, size_t count) {
  return choices.rarely() ? choices.among({-1, INT32_MIN, INT32_MAX, 1025}) : static_cast<int32_t>(count);
}

// An inference callback that asks anything of the host.
DlopStatus infer(void* context, DlopInference* self) {
  // A short struct may end between the callback and its context.
  if (context == nullptr) return DLOP_FAILED;
  Choices& choices = *static_cast<Choices*>(context);
  std::vector<DlopDim> dims{2};
  for (int steps = choices.below(4); steps > 0; --steps) {
    const DlopDim a = choices.mostly(dims.back());
    const DlopDim b = choices.size();
    self->combine(self, choices.below(13), a, b, &dims.emplace_back());
  }
  if (choices.rarely()) self->require(self, choices.edge(), choices.mostly("no"));
  const int32_t rank = choices.rarely() ? choices.among({-1, 0, 33}) : std::ssize(dims);
  const DlopShape shape{choices.mostly(dims.data()), rank, choices.dtype({{{kDLFloat, 32, 1}}})};
  const int32_t output = choices.mostly(0);
  return self->set_output(self, output, choices.mostly(&shape));
}

DlopKernel choose_kernel(Choices& choices) {
  DlopKernel kernel{.device_type =
                        choices.mostly(choices.among<int32_t>({kDLCPU, DLOP_ANY_DEVICE, kDLCUDA}))};
  if (!choices.rarely()) kernel.compute = [](const DlopCall*) -> DlopStatus { return DLOP_OK; };
  const int state = choices.below(4);
  if (state % 2 == 1)
    kernel.create_state = [](void*, DlopOpResource*, void**) -> DlopStatus { return DLOP_OK; };
  if (state >= 2) kernel.destroy_state = [](void*, void*) -> DlopStatus { return DLOP_OK; };
  return kernel;
}

std::vector<DlopExtension> choose_extensions(Choices& choices) {
  std::vector<DlopExtension> extensions(choices.below(3));
  for (DlopExtension& extension : extensions) {
    extension = {choices.mostly(choices.among({"other", "", DLOP_ELEMENTWISE, DLOP_TANGENT})),
                 choices.mostly(1U)};
    if (extension.name != nullptr && std::strcmp(extension.name, DLOP_TANGENT) == 0)
      extension.data = choices.among<const char*>({"g", "f", "h", "", nullptr});
  }
  return extensions;
}

DlopStatus define_op(DlopRegistrar* registrar, Choices& choices) {
  std::vector<DlopKernel> kernels(choices.among({1, 0, 2, 3}));
  for (DlopKernel& kernel : kernels) kernel = choose_kernel(choices);
  const std::vector<DlopExtension> extensions = choose_extensions(choices);
  Sized sized;
  const DlopOpDef op{
      .signature = choices.mostly(choices.among(
          {"f(x: f32[N]) -> (y: f32[N])", "f(x: csr f32[N, N]) -> (y: f32[N])", "f(x: f32[N]) -> (y: ?[?])",
           "g(grad_y: f32[N]) -> (grad_x: f32[N])", "g(x: f32[N]) -> (y: f32[N] views x)",
           "g(tangent_x: f32[N]) -> (tangent_y: f32[N])", "h(x: f32[N]) -> (y: csr f32[?]?)",
           "h(x: f32[N], k: int = 1) -> (grad_x: f32[N])"})),
      .doc = choices.mostly("doc"),
      .kernels = sized.lay_out(choices, kernels),
      .num_kernels = claimed(choices, kernels.size()),
      .flags = choices.mostly<uint32_t>(choices.below(4)),
      .backward = choices.among<const char*>({nullptr, "g", "f", "h", ""}),
      .infer = choices.below(2) == 1 ? infer : nullptr,
      .infer_context = &choices,
      .draws = choices.mostly(choices.below(2)),
      .num_extensions = claimed(choices, extensions.size()),
      .extensions = choices.mostly(extensions.data())};
  return registrar->define_op(registrar, sized.lay_out<DlopOpDef>(choices, {op}));
}

DlopStatus define_library(DlopRegistrar* registrar, Choices& choices) {
  const DlopLibraryDef library{
      .abi_needed = choices.mostly(1U),
      .name = choices.rarely() ? choices.among<const char*>({nullptr, "", "a.b"}) : "a"};
  return registrar->define_library(registrar, Sized().lay_out<DlopLibraryDef>(choices, {library}));
}

}  // namespace

void load_arbitrary_definitions(Choices& choices) {
  bool failed = false;
  const auto library = load_entry([&](DlopRegistrar* registrar) {
    for (int i = 0, count = 2 + choices.below(4); i < count; ++i) {
      const bool is_library = (i == 0) != choices.rarely();
      failed |= (is_library ? define_library : define_op)(registrar, choices) != DLOP_OK;
    }
    return DLOP_OK;
  });
  if (!library) return;
  expect(!failed);

  float values[2] = {};
  int64_t size = 2;
  const DlopTensor x{sizeof x, {values, {kDLCPU, 0}, 1, {kDLFloat, 32, 1}, &size}};
  const DlopTensor* const inputs[] = {&x};
  for (const DlopOp* op : std::span(library->ops, library->num_ops)) {
    Outputs outputs;
    DlopArguments arguments{.struct_size = sizeof arguments, .inputs = inputs, .num_inputs = 1};
    outputs.serve(arguments);
    if (const Call call = bind(*op, choices)) refusal(dlop_run(call.get(), &arguments));
  }
}

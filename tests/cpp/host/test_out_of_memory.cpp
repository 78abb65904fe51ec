// Kernels and entries here allocate only through the host, so every failure is the host's to handle.
#include <dlop/plugin/elementwise.h>
#include <gtest/gtest.h>

#include "array.h"
#include "script.h"
#include "shortage.h"

namespace {

struct ScarceArguments : Arguments {
  explicit ScarceArguments(std::vector<const DlopTensor*> ins, std::vector<const DlopTensor*> outs = {})
      : Arguments(std::move(ins), std::move(outs)) {
    allocate = [](void*, int32_t, DlopPart, DLTensor* tensor) { return allocate_scarce(tensor); };
  }
};

DlopStatus negate(void*, const void* const* inputs, void* const* outputs, const double*, int64_t count) {
  for (int64_t i = 0; i < count; ++i)
    static_cast<float*>(outputs[0])[i] = -static_cast<const float*>(inputs[0])[i];
  return DLOP_OK;
}

constexpr DlopNode kNodes[] = {{DLOP_OPCODE_INPUT, DLOP_NODE_REAL, {-1, -1, -1}},
                               {DLOP_OPCODE_NEGATE, DLOP_NODE_REAL, {0, -1, -1}}};
constexpr int32_t kResult = 1;
constexpr DlopElementwise kNegate{sizeof kNegate, negate, negate, nullptr, kNodes, &kResult, 2, 1, 1, 0};
constexpr DlopExtension kExtension{DLOP_ELEMENTWISE, DLOP_ELEMENTWISE_VERSION, &kNegate};
constexpr const char* kNegateSignature = "negate(x: T[...]) -> (y: T[...]) where T: f32";

TEST(OutOfMemory, Load) {
  int serial = 0;
  const auto load = [&](const host::Context&, const Attempt& attempt) {
    const std::string name = "short_of_memory_" + std::to_string(serial++);
    const Entry entry = [&](DlopRegistrar* registrar) {
      const DlopLibraryDef library{sizeof library, 1, name.c_str()};
      const DlopKernel kernel{sizeof kernel, kDLCPU, [](const DlopCall*) -> DlopStatus { return DLOP_OK; }};
      const DlopOpDef ops[] = {
          {sizeof *ops, "f(x: T[*S], ss: str[] = [\"a\"]) -> (y: T[len(ss) + 1]) where T: f32",
           "A text that is too long to lie within a string.", &kernel, 1, 0, "g"},
          {sizeof *ops, "f(x: csr T[M, K], ss: str[] = [\"a\"]) -> (y: T[M])", nullptr, &kernel, 1},
          {sizeof *ops, "g(grad_y: T[N], x: T[*S]) -> (grad_x: T[*S])", nullptr, &kernel, 1},
          {sizeof *ops, kNegateSignature, nullptr, &kernel, 1, 0, nullptr, nullptr, nullptr, 0, 1,
           &kExtension}};
      DlopStatus status = registrar->define_library(registrar, &library);
      for (const DlopOpDef& op : ops)
        status = status != DLOP_OK ? status : registrar->define_op(registrar, &op);
      return status;
    };
    use_entry(entry);
    const std::string path = new_plugin_file();
    const DlopLibrary* library = nullptr;
    if (attempt([&] { return dlop_load(path.c_str(), 0, &library); })) {
      EXPECT_EQ(host::find_op(name + ".f").backward, library->ops[1]);
    } else {
      EXPECT_EQ(library, nullptr);
      EXPECT_NE(error_of([&] { host::find_op(name + ".f"); }), "no error");
    }
  };
  fail_each_allocation(load, Keeps::Library);
}

TEST(OutOfMemory, CreateAContext) {
  fail_each_allocation([](const host::Context&, const Attempt& attempt) {
    DlopContext* context = nullptr;
    const bool made = attempt([&] { return dlop_context_create(nullptr, &context); });
    EXPECT_EQ(made, context != nullptr);
    dlop_context_free(context);
  });
}

TEST(OutOfMemory, BindAndRebind) {
  int64_t seen = 0;
  const DlopOp& op = load_op(R"(f(ks: int[] = [1], ps: float[] = [1], s: str = "", ss: str[] = []) -> ())",
                             [&](const DlopCall& call) { return seen = call.attrs[0].as.ints[0], DLOP_OK; });
  const Sizes sevens(9, 7);
  const std::vector texts{"a", "b"};
  const DlopAttr attrs[] = {host::attr("ks", sevens), host::attr("ps", sevens), host::attr("ss", texts)};
  const Arguments none({});

  fail_each_allocation([&](const host::Context& context, const Attempt& attempt) {
    DlopBoundCall* call = nullptr;
    if (attempt([&] { return dlop_bind(context.get(), &op, attrs, 3, &call); })) {
      host::check(dlop_run(call, &none));
      EXPECT_EQ(std::exchange(seen, 0), 7);
    }
    dlop_bound_call_free(call);
  });
  fail_each_allocation([&](const host::Context& context, const Attempt& attempt) {
    host::BoundCall call(context, op);
    const bool rebound = attempt([&] { return dlop_rebind(call.get(), attrs, 3); });
    call.run(none);
    EXPECT_EQ(seen, rebound ? 7 : 1);
  });
}

TEST(OutOfMemory, Infer) {
  const auto doubled = [](void*, DlopInference* self) {
    DlopDim size = 0;
    const DlopStatus status = self->combine(self, DLOP_DIM_MULTIPLY, self->inputs[0].dims[0], 2, &size);
    const DlopShape shape{&size, 1};
    return status != DLOP_OK ? status : self->set_output(self, 1, &shape);
  };
  const DlopOp& op =
      load_ops({{.signature = "f(a: T[..., K], xs: T[each N, K]+) -> (y: T[..., sum(N)], z: T[?])",
                 .extra = {.infer = doubled}}});
  const DlopDim a[] = {DLOP_DIM_SYMBOL(0), DLOP_DIM_SYMBOL(1)};
  const DlopDim x[] = {3, 4};
  const DlopShape inputs[] = {{a, 2, f32}, {x, 2, f32}, {x, 2, f32}};
  fail_each_allocation([&](const host::Context& context, const Attempt& attempt) {
    host::BoundCall call(context, op);
    const DlopInferred* inferred = nullptr;
    if (!attempt([&] { return dlop_infer(call.get(), inputs, 3, 2, &inferred); })) return;
    EXPECT_EQ(inferred->outputs[0].dims[1], 6);
    EXPECT_EQ(inferred->num_nodes, 2);
    EXPECT_EQ(inferred->num_conditions, 1);
  });
}

// y = -x through another op and the elementwise service, z = the sum of x's rows, and `first` = [x[0, 0]].
DlopStatus use_every_service(const DlopCall& call) {
  DlopOpResource* res = call.resource;
  void* memory = nullptr;
  if (const DlopStatus status = res->workspace(res, 100, &memory)) return status;
  if (const DlopStatus status = res->workspace(res, 8 << 20, &memory)) return status;
  const DlopArguments inner{sizeof inner, call.inputs, call.outputs, 1, 1};
  if (const DlopStatus status = res->call(res, "negate", &inner, nullptr, 0)) return status;
  if (const DlopStatus status = res->sum(res, &call.inputs[0]->dl, &call.outputs[1]->dl)) return status;
  if (const DlopStatus status = res->allocate_output(res, 2, 1, 64)) return status;
  element(call.outputs[2], 0) = element(call.inputs[0], 0);
  return res->allocate_output(res, 3, 1, 64);
}

DlopStatus run_negate(const DlopCall& call) {
  const void* service = call.resource->extension(call.resource, DLOP_ELEMENTWISE, DLOP_ELEMENTWISE_VERSION);
  return static_cast<const DlopElementwiseService*>(service)->run(&call, &kNegate);
}

TEST(OutOfMemory, Run) {
  static int states = 0;
  const DlopOp& op = load_ops(
      {{.signature = "f(x: f32[M, K], g: row_sparse f32[R]) -> (y: f32[M, K], z: f32[K], first: f32[n <= M],"
                     " s: csr f32[M, K])",
        .kernel = use_every_service,
        .kernel_extra = {.device_type = kDLCPU,
                         .create_state = [](void*, DlopOpResource*, void**) -> DlopStatus {
                           return may_allocate() ? (++states, DLOP_OK) : DLOP_OUT_OF_MEMORY;
                         },
                         .destroy_state = [](void*, void*) -> DlopStatus { return --states, DLOP_OK; }}},
       {kNegateSignature, run_negate, {.num_extensions = 1, .extensions = &kExtension}}});
  Floats memory{1, 2, 3, 4, 5, 6};
  const Borrowed x(memory.data(), {3, 2}, {1, 3});
  Sizes rows{0, -1, 1};
  const Borrowed indices(rows.data(), {2}, {2}, i64);
  const Array values({2});
  Borrowed g(nullptr, {2});
  g.format = DLOP_FORMAT_ROW_SPARSE;
  g.indices = &indices.dl;
  g.values = &values.dl;

  for (const bool warm : {false, true}) {
    fail_each_allocation([&](const host::Context& context, const Attempt& attempt) {
      EXPECT_EQ(states, 0);
      host::BoundCall call(context, op);
      const Array other({1, 1});
      if (warm) call.run(Arguments({&other, &g}));
      const ScarceArguments arguments({&x, &g});
      if (!attempt([&] { return dlop_run(call.get(), &arguments); })) {
        EXPECT_EQ(call.result().num_outputs, 0);
        return;
      }
      EXPECT_EQ(elements(call.result().outputs[0]), (Floats{-1, -4, -2, -5, -3, -6}));
      EXPECT_EQ(elements(call.result().outputs[1]), (Floats{6, 15}));
      EXPECT_EQ(elements(call.result().outputs[2]), Floats{1});
    });
  }
  fail_each_allocation([&](const host::Context& context, const Attempt& attempt) {
    g.flags = 0;
    const bool validated = attempt([&] { return dlop_validate_sparse(context.get(), &g, nullptr); });
    EXPECT_EQ(g.flags, validated ? DLOP_TENSOR_VALIDATED : 0);
  });
}

TEST(OutOfMemory, Backward) {
  const auto copy_twice = [](const DlopCall& call) {
    const DlopStatus status = call.resource->copy(call.resource, &call.inputs[0]->dl, &call.outputs[0]->dl);
    return status != DLOP_OK ? status
                             : call.resource->copy(call.resource, &call.inputs[1]->dl, &call.outputs[1]->dl);
  };
  const DlopOp& op =
      load_ops({{.signature = "f(a: f32[...], b: f32[...], k: int[] = [1]) -> (y: f32[...], z: f32[...])",
                 .extra = {.backward = "g"}},
                {"g(grad_y: f32[...], grad_z: f32[...], k: int[]) -> (grad_a: f32[...], grad_b: f32[...])",
                 copy_twice}});
  const Array a({2});
  const Array b({2, 2});
  const Array grad({2, 2}, {1, 2, 3, 4});
  fail_each_allocation([&](const host::Context& context, const Attempt& attempt) {
    host::BoundCall call(context, op);
    const Arguments forward({&a, &b});
    const ScarceArguments gradients({&grad});
    if (!attempt([&] { return dlop_run_backward(call.get(), &forward, &gradients); })) return;
    EXPECT_EQ(elements(call.result().outputs[0]), (Floats{4, 6}));
    EXPECT_EQ(elements(call.result().outputs[1]), Floats(4, 0));
  });
}

// For an op relu(x * w + bias) on tensors of -1, where each result sums `depth` products.
void fail_both_directions(const char* plugin, const Sizes& x_shape, const Sizes& w_shape,
                          const Sizes& y_shape, float depth) {
  const DlopOp& op = *host::load(plugin, DLOP_LOAD_REPLACE).ops[0];
  const Array x(x_shape), w(w_shape), bias({y_shape[1]}), grad_y(y_shape);
  fail_each_allocation([&](const host::Context& context, const Attempt& attempt) {
    host::BoundCall call(context, op);
    const Array y(y_shape);
    const Arguments forward({&x, &w, &bias}, {&y});
    const ScarceArguments gradients({&grad_y});
    const bool done = attempt([&] {
      DlopError* error = dlop_run(call.get(), &forward);
      return error != nullptr ? error : dlop_run_backward(call.get(), &forward, &gradients);
    });
    if (!done) return;
    EXPECT_EQ(y.values, Floats(y.values.size(), depth - 1));
    const int64_t summed = count_of(y.dl) / y_shape[1];
    EXPECT_EQ(elements(call.result().outputs[2]), Floats(y_shape[1], -summed));
  });
}

TEST(OutOfMemory, Gemm) { fail_both_directions(GEMM_RELU_PLUGIN, {8, 40}, {40, 48}, {8, 48}, 40); }

TEST(OutOfMemory, Conv) {
  fail_both_directions(CONV_RELU_PLUGIN, {1, 2, 4, 4}, {2, 2, 3, 3}, {1, 2, 2, 2}, 18);
}

// A refusal needs memory for its message.
TEST(OutOfMemory, ARefusal) {
  const DlopOp& op = load_op("f(x: f32[N], y: f32[N + 1]) -> ()");
  const Array x({2});
  fail_each_allocation([&](const host::Context& context, const Attempt& attempt) {
    host::BoundCall call(context, op);
    const Arguments arguments({&x, &x});
    attempt([&]() -> DlopError* {
      DlopError* error = dlop_run(call.get(), &arguments);
      if (dlop_error_status(error) == DLOP_OUT_OF_MEMORY) return error;
      EXPECT_STREQ(dlop_error_message(error),
                   "f: 'y' must be f32[N + 1], where N + 1 is 3 since N = 2 from 'x'; got f32[2]");
      dlop_error_free(error);
      return nullptr;
    });
  });
}

}  // namespace

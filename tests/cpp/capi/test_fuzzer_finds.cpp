// Inputs from the targets in tests/fuzz, each with its right result.
#include <dlop/plugin/body.h>
#include <gtest/gtest.h>

#include "array.h"
#include "script.h"

namespace {

TEST(FuzzerFinds, MinusOneInputsWithAndWithoutAPlan) {
  host::BoundCall call(host::Context(), load_op("f(x: f32[N]) -> ()"));
  const Array x({1});
  Arguments negative({&x});
  negative.num_inputs = -1;
  for (int round = 0; round < 2; ++round) {
    for (int repeat = 0; repeat < 2; ++repeat) {
      EXPECT_EQ(error_of([&] { call.run(negative); }), "f: its list of -1 inputs is null or negative");
    }
    call.run({&x}, {});
  }
}

TEST(FuzzerFinds, ACallbackGivesANullShape) {
  const auto give = [](void* shape, DlopInference* self) {
    return self->set_output(self, 0, static_cast<const DlopShape*>(shape));
  };
  DlopShape no_dims{nullptr, 1};
  for (DlopShape* shape : {&no_dims, static_cast<DlopShape*>(nullptr)}) {
    const DlopOp& op =
        load_ops({{.signature = "f() -> (y: f32[?])", .extra = {.infer = give, .infer_context = shape}}});
    EXPECT_EQ(error_of([&] { host::BoundCall(host::Context(), op).infer({}); }),
              "f: its inference callback gave 'y' a null shape");
  }
}

TEST(FuzzerFinds, AStrideThatReachesNoElementMayBeTheLeastInteger) {
  const auto number = [](const DlopCall& call) {
    for (int64_t i = 0; i < count_of(call.inputs[0]->dl); ++i)
      element(call.inputs[0], i) = static_cast<float>(i);
    return DLOP_OK;
  };
  host::BoundCall call(host::Context(), load_op("f(x: mut f32[...]) -> ()", number));
  Floats memory(4);
  const Borrowed transposed(memory.data(), {2, 1, 2}, {1, INT64_MIN, 2});
  const Borrowed empty(memory.data(), {3, 0}, {INT64_MIN, 1});
  call.run({&transposed}, {});
  call.run({&empty}, {});
  EXPECT_EQ(memory, (Floats{0, 1, 2, 3}));  // the kernel goes in the order of memory
}

TEST(FuzzerFinds, EmptyRowsWithNullDataSumToZero) {
  static constexpr DlopNode kNodes[] = {{DLOP_OPCODE_INPUT, DLOP_NODE_REAL, {-1, -1, -1}},
                                        {DLOP_OPCODE_SUM, DLOP_NODE_REAL, {0, -1, -1}}};
  static constexpr int32_t kResult = 1;
  static constexpr DlopBody kBody{sizeof kBody, kNodes, &kResult, 2, 1, 1, 0};
  const DlopLibrary& library = load_entry([](DlopRegistrar* registrar) {
    const DlopLibraryDef own{sizeof own, 1, "empty_rows"};
    const DlopExtension extension{DLOP_BODY, DLOP_BODY_VERSION, &kBody};
    const DlopOpDef op{.struct_size = sizeof op,
                       .signature = "total(x: f32[..., D]) -> (y: f32[...])",
                       .num_extensions = 1,
                       .extensions = &extension};
    registrar->define_library(registrar, &own);
    return registrar->define_op(registrar, &op);
  });
  const Borrowed x(nullptr, {3, 0});
  const Array y({3});
  host::BoundCall(host::Context(), *library.ops[0]).run({&x}, {&y});
  EXPECT_EQ(y.values, Floats(3, 0));
}

}  // namespace

// The elementwise extension, from a plugin that fills it in by hand.
#include <dlop/plugin/elementwise.h>
#include <gtest/gtest.h>

#include "array.h"
#include "script.h"

namespace {

constexpr const char* kSignature = "f(a: T[...], b: T[...], k: float = 2) -> (y: T[...]) where T: f32 | f64";

// y = a < b ? a : k, which also notes where it last wrote.
struct Function {
  std::vector<DlopNode> nodes{{DLOP_OPCODE_INPUT, DLOP_NODE_REAL, {-1, -1, -1}, 0},
                              {DLOP_OPCODE_INPUT, DLOP_NODE_REAL, {-1, -1, -1}, 1},
                              {DLOP_OPCODE_ATTR, DLOP_NODE_REAL, {-1, -1, -1}, 0},
                              {DLOP_OPCODE_LESS, DLOP_NODE_BOOL, {0, 1, -1}},
                              {DLOP_OPCODE_WHERE, DLOP_NODE_REAL, {3, 0, 2}}};
  int32_t result = 4;
  DlopElementwise described{
      sizeof described, loop<float>, loop<double>, this, nodes.data(), &result, 5, 2, 1, 1};
  DlopExtension extension{DLOP_ELEMENTWISE, DLOP_ELEMENTWISE_VERSION, &described};
  void* written = nullptr;
  DlopStatus status = DLOP_OK;

  template <typename T>
  static DlopStatus loop(void* context, const void* const* inputs, void* const* outputs, const double* attrs,
                         int64_t count) {
    EXPECT_TRUE(count > 0 && count % DLOP_TILE_STEP == 0);
    const auto* a = static_cast<const T*>(inputs[0]);
    const auto* b = static_cast<const T*>(inputs[1]);
    for (int64_t i = 0; i < count; ++i) static_cast<T*>(outputs[0])[i] = a[i] < b[i] ? a[i] : T(attrs[0]);
    static_cast<Function*>(context)->written = outputs[0];
    return static_cast<Function*>(context)->status;
  }

  ScriptedOp op(const char* signature = kSignature) {
    const Kernel kernel = [this](const DlopCall& call) {
      const void* service =
          call.resource->extension(call.resource, DLOP_ELEMENTWISE, DLOP_ELEMENTWISE_VERSION);
      return static_cast<const DlopElementwiseService*>(service)->run(&call, &described);
    };
    return {signature, kernel, {.flags = DLOP_OP_STRIDED, .num_extensions = 1, .extensions = &extension}};
  }
};

std::string refusal(const std::function<void(Function&)>& damage, const char* signature = kSignature) {
  Function function;
  damage(function);
  return load_error_of(entry_of({function.op(signature)}));
}

TEST(Elementwise, WritesStraightIntoAnyInputAndAllocatesNothing) {
  Function function;
  host::BoundCall call(host::Context(), load_ops({function.op()}));
  Array a({32}, Floats(32, 5));
  Array b({32}, Floats(32, 1));
  const Arguments arguments({&a, &b}, {&b});
  call.run(arguments);
  EXPECT_EQ(b.values, Floats(32, 2));
  EXPECT_EQ(function.written, b.values.data());
  const size_t before = allocations_so_far();
  call.run(arguments);
  EXPECT_EQ(allocations_so_far(), before);

  function.status = DLOP_FAILED;
  EXPECT_EQ(error_of([&] { call.run(arguments); }), "f: its elementwise loop failed");
}

TEST(Elementwise, AnUnknownOpcodeStillRunsOnTheCpu) {
  Function function;
  function.nodes[4].opcode = 1000;
  host::BoundCall call(host::Context(), load_ops({function.op()}));
  Array a({3}, {0, 5, 1});
  Array b({}, {3});
  Array y({3});
  call.run(Arguments({&a, &b}, {&y}));
  EXPECT_EQ(y.values, (Floats{0, 2, 1}));
}

TEST(Elementwise, AMalformedFunctionIsRefusedAtLoad) {
  const std::vector<std::pair<std::function<void(Function&)>, std::string>> cases{
      {[](Function& f) { f.extension.data = nullptr; }, "it is null"},
      {[](Function& f) { f.described.struct_size = 16; }, "it must have 1 to 64 inputs; got 0"},
      {[](Function& f) { f.described.num_nodes = 16385; }, "it must have 1 to 16384 nodes; got 16385"},
      {[](Function& f) { f.described.loop_f64 = nullptr; }, "it must have both loops"},
      {[](Function& f) { f.described.results = nullptr; }, "it must have nodes and results"},
      {[](Function& f) { f.nodes[0].opcode = -1; }, "node 0 has the opcode -1"},
      {[](Function& f) { f.nodes[1].index = 2; }, "node 1 reads input 2, but there are 2"},
      {[](Function& f) { f.nodes[2].index = -1; }, "node 2 reads attribute -1, but there are 1"},
      {[](Function& f) { f.nodes[3].operands[1] = 3; }, "node 3 must use only earlier nodes; got 3"},
      {[](Function& f) { f.nodes[3].operands[2] = 0; }, "node 3 must have 2 operands"},
      {[](Function& f) { f.nodes[3].type = DLOP_NODE_REAL; }, "node 3 must have the type 1; got 0"},
      {[](Function& f) { f.nodes[4].operands[0] = 0; }, "operand 0 of node 4 must be a bool"},
      {[](Function& f) { f.result = 3; }, "result 0 must be a real node; got 3"},
      {[](Function& f) { f.result = 5; }, "result 0 must be a real node; got 5"}};
  for (const auto& [damage, message] : cases)
    EXPECT_EQ(refusal(damage), "f: its elementwise function: " + message);
}

TEST(Elementwise, TheMostNodesAreAccepted) {
  EXPECT_EQ(refusal([](Function& f) {
              f.nodes.resize(DLOP_MAX_NODES, f.nodes.back());
              f.described.nodes = f.nodes.data();
              f.described.num_nodes = DLOP_MAX_NODES;
            }),
            "no error");
}

TEST(Elementwise, TheSignatureMustFit) {
  const auto of = [](const char* signature) { return refusal([](Function&) {}, signature); };
  EXPECT_EQ(of("f(a: T[...]) -> (y: T[...]) where T: f32"),
            "f: its elementwise function has 2 inputs, 1 attributes and 1 outputs, unlike its signature");
  EXPECT_EQ(of("f(a: T[...], b: T[N], k: float) -> (y: T[...]) where T: f32"),
            "f: it is elementwise, so 'b' must be T[...], for one T of f16, bf16, f32 or f64; got T[N]");
  EXPECT_EQ(of("f(a: T[...], b: T[...], k: float) -> (y: T[...]) where T: f32 | i32"),
            "f: it is elementwise, so 'a' must be T[...], for one T of f16, bf16, f32 or f64; got T[...]");
  EXPECT_EQ(of("f(a: T[...], b: T[...], k: str) -> (y: T[...]) where T: f32"),
            "f: it is generated, so 'k' must be a float, an int or a bool; got str");
}

TEST(Elementwise, TheServiceChecksACallThatTheSignatureDoesNot) {
  Function function;
  ScriptedOp op = function.op("f(a: f32[N], b: f32[M], k: float = 1) -> (y: f32[N])");
  op.extra.num_extensions = 0;
  host::BoundCall call(host::Context(), load_ops({op}));
  Array a({3});
  Array b({2});
  EXPECT_EQ(
      error_of([&] { call.run(Arguments({&a, &b})); }),
      "f: elementwise: the tensors must be dense, with one shape and one float dtype; got f32[3] and f32[2]");
}

}  // namespace

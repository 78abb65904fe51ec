// Both sides of the limits in docs/limits.md. Signatures, graphs and pipelines have tests of their own.
#include <dlop/plugin/fusion.h>
#include <gtest/gtest.h>

#include <cstring>

#include "array.h"
#include "script.h"

namespace {

constexpr int64_t kMost = int64_t{1} << 62;
constexpr DLDataType u8{kDLUInt, 8, 1};
constexpr const char* kAccepted = "no error";

// The kernel does nothing and takes any strides, so tensors may claim memory that is not there.
std::string run(const char* signature, const std::vector<const DlopTensor*>& inputs,
                const std::vector<DlopAttr>& attrs = {}) {
  const DlopOp& op = load_ops({{.signature = signature, .extra = {.flags = DLOP_OP_STRIDED}}});
  Arguments arguments(inputs);
  arguments.allocate = [](void* self, int32_t, DlopPart, DLTensor* tensor) -> DlopStatus {
    return tensor->data = self, DLOP_OK;
  };
  return error_of([&] { host::BoundCall(host::Context(), op, attrs).run(arguments); });
}

std::string take(Sizes shape, Sizes strides, DLDataType dtype) {
  static int64_t cell = 0;
  const Borrowed x(&cell, std::move(shape), std::move(strides), dtype);
  return run("f(x: T[*S]) -> ()", {&x});
}

TEST(Limits, Rank) {
  EXPECT_EQ(take(Sizes(32, 1), {}, f32), kAccepted);
  EXPECT_EQ(take(Sizes(33, 1), {}, f32), "f: 'x' must have 0 to 32 dimensions; got 33");

  const Array x31(Sizes(31, 1)), x32(Sizes(32, 1)), row({1});
  EXPECT_EQ(run("f(x: f32[*S]) -> (y: f32[*S, 1])", {&x31}), kAccepted);
  EXPECT_EQ(run("f(x: f32[*S]) -> (y: f32[*S, 1])", {&x32}), "f: 'y' would have more than 32 dimensions");
  EXPECT_EQ(run("f(a: f32[...], b: f32[..., N]) -> ()", {&x31, &row}), kAccepted);
  EXPECT_EQ(run("f(a: f32[...], b: f32[..., N]) -> ()", {&x32, &row}),
            "f: 'b' would have more than 32 dimensions once broadcast");
}

TEST(Limits, SizeAndSpan) {
  EXPECT_EQ(take({kMost}, {}, u8), kAccepted);
  EXPECT_EQ(take({kMost + 1}, {}, u8), "f: 'x' must be at most 2^62 bytes; got u8[4611686018427387905]");
  EXPECT_EQ(take({1 << 30, 1 << 30}, {}, f32), kAccepted);
  // Two of these have a product that wraps round to 0.
  for (const Sizes& shape :
       {Sizes{1 << 30, (1 << 30) + 1}, Sizes(4, 1 << 16), Sizes(32, kMost), Sizes{0, kMost}}) {
    EXPECT_TRUE(take(shape, {}, f32).starts_with("f: 'x' must be at most 2^62 bytes"));
  }
  for (const int sign : {1, -1}) {
    EXPECT_EQ(take({2}, {sign * (kMost / 4 - 1)}, f32), kAccepted);
    EXPECT_TRUE(take({2}, {sign * (kMost / 4)}, f32).starts_with("f: 'x' must span at most 2^62 bytes"));
  }
  EXPECT_EQ(take({1}, {INT64_MIN}, f32), kAccepted);
  EXPECT_TRUE(take({3}, {INT64_MIN}, f32).starts_with("f: 'x' must span at most 2^62 bytes"));
}

TEST(Limits, SizesThatTheHostWorksOut) {
  const auto product = [](const char* signature, int64_t a, int64_t b) {
    return run(signature, {}, {host::attr("a", a), host::attr("b", b)});
  };
  const char* const in_one = "f(a: int, b: int) -> (y: u8[a * b])";
  const char* const in_two = "f(a: int, b: int) -> (y: u8[a, b])";
  EXPECT_EQ(product(in_one, kMost / 2, 2), kAccepted);
  EXPECT_TRUE(product(in_one, kMost / 2 + 1, 2).ends_with("it passes 2^62"));
  EXPECT_TRUE(product(in_one, kMost, kMost).ends_with("it passes 2^62"));
  EXPECT_TRUE(
      product(in_one, kMost + 1, 0).ends_with("must be within 2^62 of zero; got 4611686018427387905"));
  EXPECT_EQ(product(in_two, kMost / 2, 2), kAccepted);
  EXPECT_TRUE(product(in_two, kMost / 2 + 1, 2).starts_with("f: 'y' must be at most 2^62 bytes"));

  char cell = 0;
  const Borrowed column(&cell, {kMost / 2, 1}, {}, u8), two(&cell, {2}, {}, u8), three(&cell, {3}, {}, u8);
  EXPECT_EQ(run("f(a: u8[...], b: u8[...]) -> ()", {&column, &two}), kAccepted);
  EXPECT_TRUE(
      run("f(a: u8[...], b: u8[...]) -> ()", {&column, &three}).starts_with("f: 'a' must be at most 2^62"));
}

TEST(Limits, OutputsAndAttributes) {
  const auto load = [](const char* before, const char* type, int count, const char* after) {
    std::string signature = before;
    for (int i = 0; i < count; ++i) signature += "p" + std::to_string(i) + ": " + type + ", ";
    return load_error_of(entry_of({{signature + after}}));
  };
  EXPECT_EQ(load("f() -> (", "f32[]", 64, ")"), kAccepted);
  EXPECT_NE(load("f() -> (", "f32[]", 65, ")").find("an op may have 64 outputs at most"), std::string::npos);
  EXPECT_EQ(load("f(", "int", 64, ") -> ()"), kAccepted);
  EXPECT_NE(load("f(", "int", 65, ") -> ()").find("an op may have 64 attributes at most"), std::string::npos);
}

TEST(Limits, VariadicTensors) {
  const Array x({1});
  const char* const signature = "f(first: f32[1], xs: f32[each N]+) -> (y: f32[sum(N)])";
  EXPECT_EQ(run(signature, std::vector<const DlopTensor*>(1 + 4096, &x)), kAccepted);
  EXPECT_EQ(run(signature, std::vector<const DlopTensor*>(1 + (1 << 20) + 1, &x)),
            "f: 'xs' may have 1048576 tensors at most; got 1048577");
}

TEST(Limits, ListsAndStrings) {
  const auto list = [](int count) { return run("f(ks: int[]) -> ()", {}, {host::attr("ks", Sizes(count))}); };
  const auto text = [](int bytes) {
    return run("f(s: str) -> ()", {}, {host::attr("s", std::string(bytes, 'a').c_str())});
  };
  EXPECT_EQ(list(1 << 20), kAccepted);
  EXPECT_EQ(list((1 << 20) + 1), "f: attribute 'ks' must have 0 to 1048576 items; got 1048577");
  EXPECT_EQ(text(1 << 20), kAccepted);
  EXPECT_EQ(text((1 << 20) + 1),
            "f: attribute 's' must have strings of at most 1048576 bytes; got a longer one");
}

TEST(Limits, OpsInALibrary) {
  int accepted = 0;
  const Entry named = entry_of({});
  const Entry endless = [&](DlopRegistrar* registrar) {
    const DlopKernel kernel{sizeof kernel, kDLCPU, [](const DlopCall*) -> DlopStatus { return DLOP_OK; }};
    for (named(registrar); accepted < 70'000; ++accepted) {
      const std::string signature = "f" + std::to_string(accepted) + "() -> ()";
      const DlopOpDef op{sizeof op, signature.c_str(), nullptr, &kernel, 1};
      if (registrar->define_op(registrar, &op) != DLOP_OK) break;
    }
    return DLOP_OK;
  };
  EXPECT_EQ(load_error_of(endless), "a library may have 65536 ops at most");
  EXPECT_EQ(accepted, 65536);
}

TEST(Limits, DrawsAndExtensions) {
  const auto load = [](DlopOpDef extra) {
    return load_error_of(entry_of({{.signature = "f() -> ()", .extra = extra}}));
  };
  EXPECT_EQ(load({.draws = 65536}), kAccepted);
  EXPECT_EQ(load({.draws = 65537}), "f: its draws must be 0 to 65536; got 65537");
  const std::vector<DlopExtension> extensions(1025, {"other"});
  EXPECT_EQ(load({.num_extensions = 1024, .extensions = extensions.data()}), kAccepted);
  EXPECT_EQ(load({.num_extensions = 1025, .extensions = extensions.data()}),
            "there may be 0 to 1024 extensions; got 1025");
}

TEST(Limits, OpsInAChain) {
  static std::string chain = "a.b";
  static DlopFusion fusion{sizeof fusion};
  const DlopExtension extension{DLOP_FUSION, DLOP_FUSION_VERSION, &fusion};
  const Entry entry = entry_of({{.signature = "f(x: f32[N]) -> (y: f32[N])",
                                 .extra = {.num_extensions = 1, .extensions = &extension}}});
  for (int i = 1; i < 17; ++i) chain += " a.b";
  fusion.chain = chain.c_str();
  EXPECT_TRUE(load_error_of(entry).starts_with("f: the chain that it fuses must have 2 to 16 ops"));
  fusion.chain += std::strlen("a.b ");
  EXPECT_EQ(load_error_of(entry), kAccepted);
}

TEST(Limits, OpsCallingOps) {
  const DlopOp& op = load_op("f(left: int) -> ()", [](const DlopCall& call) {
    const DlopArguments none{sizeof none};
    const DlopAttr left = host::attr("left", call.attrs[0].as.i - 1);
    return left.as.i < 0 ? DLOP_OK : call.resource->call(call.resource, "f", &none, &left, 1);
  });
  const auto descend = [&](int levels) {
    return error_of([&] { host::BoundCall(host::Context(), op, {host::attr("left", levels)}).run({}, {}); });
  };
  EXPECT_EQ(descend(64), kAccepted);
  EXPECT_TRUE(descend(65).ends_with("f: ops may call ops 64 levels deep at most"));
}

TEST(Limits, SymbolicSteps) {
  const auto count_up = [](void*, DlopInference* self) {
    DlopDim dim = self->inputs[0].dims[0];
    DlopStatus status = DLOP_OK;
    for (int64_t i = 0; i < self->attrs[0].as.i && status == DLOP_OK; ++i) {
      status = self->combine(self, DLOP_DIM_ADD, dim, 1, &dim);
    }
    return status;
  };
  const DlopOp& op =
      load_ops({{.signature = "f(x: f32[N], steps: int) -> ()", .extra = {.infer = count_up}}});
  const DlopDim symbol = DLOP_DIM_SYMBOL(0);
  const auto infer = [&](int steps) {
    host::BoundCall call(host::Context(), op, {host::attr("steps", steps)});
    return error_of([&] { call.infer({{&symbol, 1, f32}}, 1); });
  };
  EXPECT_EQ(infer(65536), kAccepted);
  EXPECT_TRUE(infer(65537).ends_with("it takes more than 65536 symbolic steps"));
}

TEST(Limits, Threads) {
  EXPECT_EQ(error_of([] { host::Context().set(DLOP_SETTING_THREADS, 4096); }), kAccepted);
  EXPECT_EQ(error_of([] { host::Context().set(DLOP_SETTING_THREADS, 4097); }),
            "the number of threads must be 0 to 4096; got 4097");
}

}  // namespace

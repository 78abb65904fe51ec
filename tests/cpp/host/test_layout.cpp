#include <gtest/gtest.h>

#include <cstring>
#include <numeric>
#include <random>
#include <set>

#include "array.h"
#include "script.h"

namespace {

host::BoundCall basics(const char* op) {
  return {host::Context(), host::find_op(host::load(BASICS_PLUGIN, DLOP_LOAD_REPLACE), op)};
}

// y[i] = x[last - i], which goes wrong if the two share memory.
DlopStatus reverse(const DlopCall& call) {
  const int64_t count = count_of(call.inputs[0]->dl);
  for (int64_t i = 0; i < count; ++i) element(call.outputs[0], i) = element(call.inputs[0], count - 1 - i);
  return DLOP_OK;
}

TEST(Layout, OneBoundCallTakesEveryLayout) {
  host::BoundCall square = basics("square");
  const auto squared = [&](const Borrowed& x) {
    const Array y(x.sizes);
    square.run({&x}, {&y});
    return y.values;
  };
  float data[] = {1, 2, 3, 4, 5, 6};
  EXPECT_EQ(squared({data, {3, 2}}), (Floats{1, 4, 9, 16, 25, 36}));
  EXPECT_EQ(squared({data, {3, 2}, {1, 3}}), (Floats{1, 16, 4, 25, 9, 36}));
  EXPECT_EQ(squared({data, {3, 2}}), (Floats{1, 4, 9, 16, 25, 36}));
  EXPECT_EQ(squared({data + 2, {3}, {-1}}), (Floats{9, 4, 1}));
  EXPECT_EQ(squared({data + 2, {}}), Floats{9});
  EXPECT_EQ(squared({nullptr, {0, 3}}), Floats{});

  Borrowed offset(data, {2});
  offset.dl.byte_offset = 4;
  EXPECT_EQ(squared(offset), (Floats{4, 9}));
  alignas(4) char bytes[12];
  std::memcpy(bytes + 1, data, 8);
  EXPECT_EQ(squared({bytes + 1, {2}}), (Floats{1, 4}));
}

TEST(Layout, TheKernelSeesDenseTensorsUnlessItTakesStrides) {
  for (const uint32_t flags : {0U, uint32_t{DLOP_OP_STRIDED}}) {
    Sizes strides;
    const DlopOp& op = load_ops({{"f(a: f32[...], b: f32[...]) -> ()",
                                  [&](const DlopCall& call) {
                                    const DLTensor& a = call.inputs[0]->dl;
                                    strides.assign(a.strides, a.strides + a.ndim);
                                    EXPECT_EQ(elements(call.inputs[0]), (Floats{1, 2, 3, 1, 2, 3}));
                                    return DLOP_OK;
                                  },
                                  {.flags = flags}}});
    const Array a({3}, {1, 2, 3});
    const Array b({2, 1});
    host::BoundCall(host::Context(), op).run({&a, &b}, {});
    EXPECT_EQ(strides, flags == 0 ? (Sizes{3, 1}) : (Sizes{0, 1}));
  }
}

// Any two slices of one buffer: the result is as if the input were read first, and nothing else changes.
TEST(Layout, RandomOverlapsOfInputAndOutput) {
  std::mt19937 random(3);  // NOLINT(bugprone-random-generator-seed)
  const Sizes layouts[] = {{3, 1}, {1, 2}, {6, 2}, {-3, 1}, {8, -1}, {2, 8}, {8, 1}};
  for (const uint32_t flags : {0U, uint32_t{DLOP_OP_STRIDED}}) {
    host::BoundCall call(host::Context(),
                         load_ops({{"f(x: f32[*S]) -> (y: f32[*S])", reverse, {.flags = flags}}}));
    for (int round = 0; round < 3000; ++round) {
      Floats memory(64);
      std::iota(memory.begin(), memory.end(), 0.0F);
      Floats expected = memory;
      const size_t x_at = 16 + random() % 16;
      const size_t y_at = 16 + random() % 16;
      const Borrowed x(&memory[x_at], {2, 3}, layouts[round / 7 % 7]);
      const Borrowed y(&memory[y_at], {2, 3}, layouts[round / 49 % 7]);
      const Borrowed expected_y(&expected[y_at], y.sizes, y.steps);
      for (int i = 0; i < 6; ++i) element(&expected_y, i) = element(&x, 5 - i);
      call.run({&x}, {&y});
      ASSERT_EQ(memory, expected) << "round " << round;
    }
  }
}

TEST(Layout, AnOutputGetsItsInputsBufferOnlyIfItMayReuseIt) {
  for (const std::string hint : {"", " reuses x"}) {
    bool shared = false;
    const DlopOp& op = load_op("f(x: f32[N]) -> (y: f32[N]" + hint + ")", [&](const DlopCall& call) {
      shared = call.inputs[0]->dl.data == call.outputs[0]->dl.data;
      return DLOP_OK;
    });
    const Array x({4});
    host::BoundCall(host::Context(), op).run({&x}, {&x});
    EXPECT_EQ(shared, !hint.empty());
  }
}

TEST(Layout, AnInPlaceRunDoesNotExcuseAShiftedOne) {
  host::BoundCall square = basics("square");
  Floats memory = {2, 3, 1};
  const Borrowed first(memory.data(), {2});
  const Borrowed shifted(&memory[1], {2});
  square.run({&first}, {&first});
  square.run({&first}, {&first});
  EXPECT_EQ(memory, (Floats{16, 81, 1}));
  square.run({&first}, {&shifted});
  EXPECT_EQ(memory, (Floats{16, 256, 6561}));
}

TEST(Layout, MutInputs) {
  const DlopOp& op = load_op("f(w: mut f32[..., N], g: f32[..., N]) -> ()", [](const DlopCall& call) {
    const int64_t count = count_of(call.inputs[0]->dl);
    for (int64_t i = 0; i < count; ++i) element(call.inputs[0], i) += element(call.inputs[1], count - 1 - i);
    return DLOP_OK;
  });
  host::BoundCall call(host::Context(), op);
  Array w({4}, {1, 2, 3, 4});
  call.run({&w, &w}, {});
  EXPECT_EQ(w.values, (Floats{5, 5, 5, 5}));

  const Borrowed odd(&w.values[1], {2}, {2});
  const Array g({2}, {10, 20});
  call.run({&odd, &g}, {});
  EXPECT_EQ(w.values, (Floats{5, 25, 5, 15}));

  const Array wide({3, 4});
  EXPECT_EQ(error_of([&] { call.run({&w, &wide}, {}); }),
            "f: 'w' is written, so it cannot be broadcast and must be f32[3, 4]; got f32[4]");
}

TEST(Layout, OutputsMayInterleaveButNotOverlap) {
  host::BoundCall call(host::Context(), load_op("f() -> (a: f32[2], b: f32[2])", [](const DlopCall& made) {
                         for (int i = 0; i < 4; ++i)
                           element(made.outputs[i / 2], i % 2) = static_cast<float>(i);
                         return DLOP_OK;
                       }));
  Floats memory(4, -1);
  const Borrowed first(memory.data(), {2});
  const Borrowed shifted(&memory[1], {2});
  EXPECT_EQ(error_of([&] { call.run({}, {&first, &shifted}); }),
            "f: 'a' and 'b' are both written, so they must not share memory");
  EXPECT_EQ(memory, Floats(4, -1));

  const Borrowed even(memory.data(), {2}, {2});
  const Borrowed odd(&memory[1], {2}, {2});
  call.run({}, {&even, &odd});
  EXPECT_EQ(memory, (Floats{0, 2, 1, 3}));
}

// Each fault comes after a good call, so the quick comparison has to notice it too.
TEST(Layout, ARefusedCallWritesNothing) {
  host::BoundCall square = basics("square");
  const auto refusal = [&](const std::function<void(DlopTensor&, DlopTensor&)>& spoil) {
    Array x({2}, {2, 3});
    Array y({2});
    square.run({&x}, {&y});
    y.values.assign(2, 7);
    spoil(x, y);
    const std::string message = error_of([&] { square.run({&x}, {&y}); });
    EXPECT_EQ(y.values, Floats(2, 7));
    return message.substr(std::strlen("square: "));
  };
  int64_t zero = 0;
  int64_t huge = INT64_MAX;
  EXPECT_EQ(refusal([](auto& x, auto&) { x.dl.data = nullptr; }), "'x' is f32[2], but its data is null");
  EXPECT_EQ(refusal([](auto& x, auto&) { x.dl.shape = nullptr; }),
            "'x' has 1 dimensions, but its shape is null");
  EXPECT_EQ(refusal([](auto& x, auto&) { x.dl.shape[0] = -2; }),
            "'x' must have no negative size; got f32[-2]");
  EXPECT_EQ(refusal([](auto& x, auto&) { x.dl.ndim = 33; }), "'x' must have 0 to 32 dimensions; got 33");
  EXPECT_EQ(refusal([](auto& x, auto&) { x.dl.dtype.code = 255; }),
            "'x' must have a dtype that dlop knows; got dtype(code=255, bits=32, lanes=1)");
  EXPECT_EQ(refusal([](auto& x, auto&) { x.struct_size = 0; }),
            "the struct_size of 'x' must be sizeof(DlopTensor); got 0");
  EXPECT_EQ(refusal([&](auto& x, auto&) { x.dl.shape = &huge; }),
            "'x' must be at most 2^62 bytes; got f32[9223372036854775807]");
  EXPECT_TRUE(
      refusal([&](auto& x, auto&) { x.dl.strides = &huge; }).starts_with("'x' must span at most 2^62 bytes"));
  EXPECT_EQ(refusal([](auto&, auto& y) { y.dl.shape[0] = 1; }), "the output 'y' must be f32[2]; got f32[1]");
  EXPECT_EQ(refusal([](auto&, auto& y) { y.dl.dtype = i32; }), "the output 'y' must be f32[2]; got i32[2]");
  EXPECT_EQ(refusal([](auto&, auto& y) { y.flags = DLOP_TENSOR_READ_ONLY; }),
            "'y' is written, so it must not be read-only");
  EXPECT_EQ(refusal([&](auto&, auto& y) { y.dl.strides = &zero; }),
            "'y' is written, so its elements must not share memory; got f32[2] with strides [0]");
  EXPECT_EQ(refusal([](auto&, auto& y) { y.dl.device = {kDLCUDA, 1}; }),
            "'y' must be on cpu, since 'x' is; got cuda:1");
  EXPECT_EQ(refusal([](auto& x, auto& y) { x.dl.device = y.dl.device = {kDLROCM, 0}; }),
            "its tensors must be on cpu, where it has a kernel; got rocm:0");
  const Array x({2});
  EXPECT_EQ(error_of([&] { square.run({&x}, {}); }),
            "square: no tensor was given for the output 'y', and no allocator");
}

TEST(Layout, Views) {
  const DlopOp& op = load_ops({{"flatten(x: T[*S]) -> (y: T[prod(S)] views x)", nullptr}});
  host::BoundCall call(host::Context(), op);
  Array x({2, 3}, {1, 2, 3, 4, 5, 6});
  const Arguments dense({&x});
  call.run(dense);
  EXPECT_EQ(dense.buffers_allocated(), 0);
  EXPECT_EQ(call.result().outputs[0]->dl.data, x.values.data());
  EXPECT_EQ(sizes_of(call.result().outputs[0]->dl), Sizes{6});

  const Borrowed transposed(x.values.data(), {3, 2}, {1, 3});
  const Arguments strided({&transposed});
  call.run(strided);
  EXPECT_EQ(elements(call.result().outputs[0]), (Floats{1, 4, 2, 5, 3, 6}));

  const Array y({6});
  call.run({&x}, {&y});
  EXPECT_EQ(y.values, x.values);
}

TEST(Layout, ViewsMayBeWrittenOverEachOthersInputs) {
  const DlopOp& op = load_ops({{"f(a: T[N], b: T[N]) -> (p: T[N] views a, q: T[N] views b)", nullptr}});
  const Array a({2}, {1, 2});
  const Array b({2}, {3, 4});
  host::BoundCall(host::Context(), op).run({&a, &b}, {&b, &a});
  EXPECT_EQ(a.values, (Floats{3, 4}));
  EXPECT_EQ(b.values, (Floats{1, 2}));
}

TEST(Layout, AViewDoesNotUndoAWriteToItsBuffer) {
  host::BoundCall call(host::Context(),
                       load_op("f(x: f32[N], w: mut f32[N]) -> (y: f32[N] views x)",
                               [](const DlopCall& made) { return element(made.inputs[1], 0) = 9, DLOP_OK; }));
  const Array x({2}, {1, 2});
  call.run(Arguments({&x, &x}));
  EXPECT_EQ(x.values, (Floats{9, 2}));
  EXPECT_EQ(call.result().outputs[0]->dl.data, x.dl.data);
}

TEST(Layout, RunningAgainOnOtherMemory) {
  host::BoundCall add = basics("add");
  EXPECT_EQ(error_of([&] { add.run_again({}); }),
            "add: there is no successful run with these attributes to repeat");
  for (const Sizes& shape : {Sizes{2}, Sizes{1}}) {
    const Array a({2});
    const Array b(shape);
    const Array y({2});
    add.run({&a, &b}, {&y});
    Floats memory = {1, 2, 10, 20, 0, 0};
    add.run_again({memory.data(), &memory[2], &memory[4]});
    EXPECT_EQ(memory, (Floats{1, 2, 10, 20, 11, shape[0] == 2 ? 22.0F : 12.0F}));
    EXPECT_EQ(y.values, (Floats{-2, -2}));
  }
}

TEST(Layout, RunningAgainMovesWithTheBoundCall) {
  host::BoundCall first = basics("square");
  const Array x({1});
  first.run({&x}, {&x});
  host::BoundCall second = std::move(first);
  float value = 3;
  // NOLINTNEXTLINE(bugprone-use-after-move, clang-analyzer-cplusplus.Move)
  EXPECT_EQ(error_of([&] { first.run_again({&value, &value}); }), "'call' must not be null");
  second.run_again({&value, &value});
  EXPECT_EQ(value, 9);
}

// The C function and host.hpp's inline form must end a run alike, however the kernel ends it.
TEST(Layout, RunningAgainEndsAsAnyRun) {
  enum class Ending { Well, WithWorkspace, Recovered, Refused, Silent } ending{};
  std::set<void*> workspaces;
  const DlopOp& op = load_op("f(x: f32[N]) -> (y: f32[N])", [&](const DlopCall& call) -> DlopStatus {
    *static_cast<float*>(call.outputs[0]->dl.data) = 2 * *static_cast<float*>(call.inputs[0]->dl.data);
    if (void* memory = nullptr; ending == Ending::WithWorkspace) {
      call.resource->workspace(call.resource, 64, &memory);
      workspaces.insert(memory);
    }
    if (ending == Ending::Recovered) call.resource->fail(call.resource, DLOP_FAILED, "got over");
    if (ending == Ending::Refused) return call.resource->fail(call.resource, DLOP_FAILED, "refused");
    return ending == Ending::Silent ? DLOP_FAILED : DLOP_OK;
  });
  for (const bool inline_form : {false, true}) {
    host::BoundCall call(host::Context(), op);
    const Array x({1});
    const Array y({1});
    const auto again = [&](Ending how) {
      ending = how;
      Floats memory = {3, 0};
      const std::vector<void*> data = {memory.data(), &memory[1]};
      inline_form ? call.run_again({data[0], data[1]}) : call.run_again(data);
      EXPECT_EQ(memory[1], 6);
    };
    const auto start = [&] {
      ending = Ending::Well;
      call.run({&x}, {&y});
      EXPECT_EQ(dlop_shortcut(call.get())->num_tensors, 2);
    };
    start();
    workspaces.clear();
    for (const Ending how : {Ending::Well, Ending::WithWorkspace, Ending::WithWorkspace, Ending::Recovered})
      again(how);
    EXPECT_EQ(workspaces.size(), 1);
    EXPECT_EQ(error_of([&] { again(Ending::Silent); }),
              "f: its kernel failed with status " + std::to_string(DLOP_FAILED) + ", and gave no reason");
    EXPECT_EQ(call.result().partial, 1);
    EXPECT_EQ(error_of([&] { again(Ending::Well); }),
              "f: there is no successful run with these attributes to repeat");
    start();
    EXPECT_EQ(error_of([&] { again(Ending::Refused); }), "f: refused");
  }
}

TEST(Layout, WarmRunsAllocateNothing) {
  const DlopOp& op =
      load_op("f(a: T[..., N], b: T[..., N], rate: float = 0) -> (y: T[..., N])", [](const DlopCall& call) {
        void* memory = nullptr;
        return call.resource->workspace(call.resource, 100, &memory) |
               call.resource->workspace(call.resource, 100000, &memory);
      });
  host::BoundCall call(host::Context(), op);
  Array a({4, 3});
  Array b({4, 3});
  Array y({4, 3});
  const Array row({3});
  const auto round = [&](double rate) {
    call.rebind({host::attr("rate", rate)});
    call.run({&a, &b}, {&y});
    call.run_again({b.dl.data, a.dl.data, y.dl.data});
    call.run({&a, &row}, {&y});
    call.run({&a, &b}, {&a});
  };
  round(1);
  const size_t before = allocations_so_far();
  for (int i = 2; i < 10; ++i) round(i);
  EXPECT_EQ(allocations_so_far(), before);
  const host::BoundCall another(host::Context(), op);
  EXPECT_GT(allocations_so_far(), before);
}

}  // namespace

#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <set>
#include <thread>

#include "array.h"
#include "script.h"

namespace {

DlopStatus call_with_same_tensors(const DlopCall& call, const char* op) {
  const DlopArguments arguments{sizeof arguments, call.inputs, call.outputs, call.num_inputs,
                                call.num_outputs};
  return call.resource->call(call.resource, op, &arguments, nullptr, 0);
}

TEST(Failures, NameTheOpAndLeaveTheCallUsable) {
  Kernel behaviour;
  host::BoundCall call(host::Context(),
                       load_op("f() -> ()", [&](const DlopCall& made) { return behaviour(made); }));
  const auto outcome = [&](const Kernel& kernel) {
    behaviour = kernel;
    return error_of([&] { call.run({}, {}); });
  };
  for (int round = 0; round < 2; ++round) {
    EXPECT_EQ(outcome([](auto& c) { return c.resource->fail(c.resource, DLOP_FAILED, "no {luck}"); }),
              "f: no {luck}");
    EXPECT_EQ(outcome([](auto& c) { return c.resource->fail(c.resource, DLOP_FAILED, "got over") * 0; }),
              "no error");
    EXPECT_EQ(outcome([](auto&) { return -1; }), "f: its kernel failed with status -1, and gave no reason");
    EXPECT_EQ(outcome([](auto&) -> DlopStatus { throw std::runtime_error("thrown"); }), "f: thrown");
    EXPECT_EQ(outcome([](auto&) { return DLOP_OK; }), "no error");
  }
}

TEST(Failures, TellARefusalFromAKernelThatBegan) {
  DlopStatus status = DLOP_INVALID_ARGUMENT;
  host::BoundCall call(host::Context(),
                       load_op("f(w: mut f32[1]) -> ()", [&](const DlopCall&) { return status; }));
  const auto partial = [&](const Array& w) {
    error_of([&] { call.run({&w}, {}); });
    return call.result().partial;
  };
  for (int round = 0; round < 2; ++round) {
    status = DLOP_INVALID_ARGUMENT;
    EXPECT_EQ(partial(Array({1})), 1);
    EXPECT_EQ(partial(Array({2})), 0);
    status = DLOP_OK;
    EXPECT_EQ(partial(Array({1})), 0);
  }
}

TEST(Workspace, RequestsAreAlignedAndApart) {
  host::BoundCall call(host::Context(), load_op("f() -> ()", [](const DlopCall& made) {
                         const size_t sizes[] = {1, 0, 5000, 64, 1 << 20, 3};
                         void* memory[6];
                         for (int i = 0; i < 6; ++i) {
                           EXPECT_EQ(made.resource->workspace(made.resource, sizes[i], &memory[i]), DLOP_OK);
                           EXPECT_EQ(reinterpret_cast<uintptr_t>(memory[i]) % 64, 0);
                           std::memset(memory[i], i, sizes[i]);
                         }
                         for (int i = 0; i < 6; ++i) {
                           const auto* bytes = static_cast<const char*>(memory[i]);
                           EXPECT_EQ(std::count(bytes, bytes + sizes[i], i), sizes[i]);
                         }
                         return made.resource->workspace(made.resource, SIZE_MAX, memory);
                       }));
  for (int round = 0; round < 2; ++round) {
    EXPECT_EQ(error_of([&] { call.run({}, {}); }),
              "f: cannot allocate 18446744073709551615 bytes of workspace");
  }
}

TEST(Workspace, AContextsCallsShareLargeBlocks) {
  std::set<void*> blocks;
  const DlopOp& op = load_op("f() -> ()", [&](const DlopCall& made) {
    for (int i = 0; i < 2; ++i) {
      void* memory = nullptr;
      EXPECT_EQ(made.resource->workspace(made.resource, 3 << 20, &memory), DLOP_OK);
      std::memset(memory, 0, 3 << 20);
      blocks.insert(memory);
    }
    return DLOP_OK;
  });
  const host::Context context;
  std::deque<host::BoundCall> layers;
  for (int i = 0; i < 10; ++i) layers.emplace_back(context, op).run({}, {});
  EXPECT_EQ(blocks.size(), 2);
}

TEST(State, IsMadeOnceAndDestroyedWithItsCall) {
  static int alive = 0;
  int seen = 0;
  const DlopOp& op = load_ops(
      {{.signature = "f(x: f32[N]) -> ()",
        .kernel = [&](const DlopCall& call) { return seen = ++*static_cast<int*>(call.state), DLOP_OK; },
        .kernel_extra = {.device_type = kDLCPU,
                         .create_state = [](void*, DlopOpResource*, void** state) -> DlopStatus {
                           *state = new int(0);
                           return ++alive * 0;
                         },
                         .destroy_state = [](void*, void* state) -> DlopStatus {
                           delete static_cast<int*>(state);
                           return --alive * 0;
                         }}}});
  {
    host::BoundCall call(host::Context(), op);
    for (const int size : {1, 1, 2}) {
      const Array x({size});
      call.run({&x}, {});
    }
    EXPECT_EQ(seen, 3);
    EXPECT_EQ(alive, 1);
  }
  EXPECT_EQ(alive, 0);
}

TEST(State, AVouchDoesNotCarryOverToOtherMemory) {
  uint64_t identity = 0;
  host::BoundCall call(
      host::Context(), load_op("f(w: f32[N]) -> ()", [&](const DlopCall& made) {
        identity = (made.inputs[0]->flags & DLOP_TENSOR_VOUCHED) != 0 ? made.inputs[0]->identity : 0;
        return DLOP_OK;
      }));
  Array w({1});
  w.flags = DLOP_TENSOR_VOUCHED;
  for (w.identity = 1; w.identity < 4; ++w.identity) {
    call.run({&w}, {});
    EXPECT_EQ(identity, w.identity);
  }
  call.run_again({w.dl.data});
  EXPECT_EQ(identity, 0);
}

TEST(State, AVouchDoesNotCarryOverToABroadcast) {
  bool vouched = false;
  host::BoundCall call(host::Context(), load_ops({{"f(x: f32[..., N], w: f32[..., N]) -> ()",
                                                   [&](const DlopCall& made) {
                                                     vouched = made.inputs[1]->flags == DLOP_TENSOR_VOUCHED;
                                                     return DLOP_OK;
                                                   },
                                                   {.flags = DLOP_OP_STRIDED}}}));
  Array w({2});
  w.flags = DLOP_TENSOR_VOUCHED;
  for (const int rows : {1, 1, 3, 3, 1}) {
    const Array x({rows, 2});
    call.run({&x, &w}, {});
    EXPECT_EQ(vouched, rows == 1);
  }
}

TEST(Random, TheFormsOfAnOpDeclareTheSameDraws) {
  EXPECT_EQ(load_error_of(entry_of({{"f(a: f32[M, K]) -> ()"},
                                    {.signature = "f(a: csr f32[M, K]) -> ()", .extra = {.draws = 2}}})),
            "f: its forms must declare the same draws; got 0 and 2");
}

TEST(Random, ConcurrentCallsNeverShareCounters) {
  const DlopOp& op = load_ops({{.signature = "f() -> ()", .extra = {.draws = 3}}});
  host::Context context;
  context.set_random_state(9, 8);
  std::vector<uint64_t> offsets(4000);
  {
    std::vector<std::jthread> threads(4);
    for (size_t t = 0; t < 4; ++t) {
      threads[t] = std::jthread([&, t] {
        host::BoundCall call(context, op);
        for (size_t i = t; i < offsets.size(); i += 4) {
          call.run({}, {});
          offsets[i] = call.result().random.offset;
        }
      });
    }
  }
  std::ranges::sort(offsets);
  for (size_t i = 0; i < offsets.size(); ++i) ASSERT_EQ(offsets[i], 8 + 12 * i);
  EXPECT_EQ(context.next_key(0).seed, 9);
}

TEST(Calls, AKernelCallsOtherOps) {
  host::load(BASICS_PLUGIN, DLOP_LOAD_REPLACE);
  const char* callee = "inner";
  host::BoundCall call(host::Context(),
                       load_ops({{"outer(x: T[N]) -> (y: T[N])",
                                  [&](const DlopCall& made) { return call_with_same_tensors(made, callee); }},
                                 {"inner(x: f32[N]) -> (y: f32[N])", [](const DlopCall& made) {
                                    return call_with_same_tensors(made, "basics.square");
                                  }}}));
  const Array x({2}, {2, 3});
  const Array y({2});
  call.run({&x}, {&y});
  const size_t before = allocations_so_far();
  call.run({&x}, {&y});
  EXPECT_EQ(allocations_so_far(), before);
  EXPECT_EQ(y.values, (Floats{4, 9}));

  const Borrowed integers(y.dl.data, {2}, {}, i32);
  EXPECT_EQ(error_of([&] { call.run({&integers}, {&integers}); }),
            "outer: inner: 'x' must be f32[N]; got i32[2]");
  callee = "nowhere.f";
  EXPECT_EQ(error_of([&] { call.run({&x}, {&y}); }),
            "outer: cannot find \"nowhere.f\": no library \"nowhere\" is loaded");
  callee = "outer";
  EXPECT_TRUE(
      error_of([&] { call.run({&x}, {&y}); }).ends_with("outer: ops may call ops 64 levels deep at most"));
}

TEST(Calls, ARandomCalleeTakesItsCallersDraws) {
  std::vector<uint64_t> offsets;
  const auto three_calls = [](const DlopCall& made) {
    DlopStatus status = DLOP_OK;
    for (int i = 0; i < 3 && status == DLOP_OK; ++i) status = call_with_same_tensors(made, "inner");
    return status;
  };
  const auto note = [&](const DlopCall& made) {
    return offsets.push_back(made.resource->random->offset), DLOP_OK;
  };
  host::BoundCall call(host::Context(), load_ops({{"outer() -> ()", three_calls, {.draws = 5}},
                                                  {"inner() -> ()", note, {.draws = 2}}}));
  EXPECT_EQ(
      error_of([&] { call.run({}, {}); }),
      "outer: it calls 'inner', which takes 2 random draws, but has only 1 left of those that it declares");
  EXPECT_EQ(offsets, (std::vector<uint64_t>{12, 4}));
}

// An embedder that notes each service that it is asked for, and answers all alike.
struct Embedder : testing::Test {
  static DlopStatus note(void* user, const char* service) {
    auto& self = *static_cast<Embedder*>(user);
    self.asked.insert(service);
    return self.answer;
  }

  std::set<std::string> asked;
  DlopStatus answer = DLOP_OK;
  const DlopServices services{
      .struct_size = sizeof services,
      .user = this,
      .parallel_for = [](void* user, int64_t, int64_t, DlopRangeBody,
                         void*) { return note(user, "parallel_for"); },
      .gemm = [](void* user, DlopOpResource*, const DlopGemm*) { return note(user, "gemm"); },
      .conv = [](void* user, DlopOpResource*, const DlopConv*) { return note(user, "conv"); },
      .activate = [](void* user, DlopOpResource*, const DlopActivate*) { return note(user, "activate"); },
      .call = [](void* user, DlopOpResource*, const char*, const DlopArguments*, const DlopAttr*,
                 int32_t) { return note(user, "call"); },
      .extension = [](void* user, const char*, uint32_t version) -> const void* {
        return version == 2 ? user : nullptr;
      }};

  std::atomic<int64_t> covered = 0;
  const Array x{{1, 1, 1}, {3}};
  const Array product{{1, 1, 1}};
  const Array convolved{{1, 1, 1}};
  const Array activated{{1, 1, 1}};
  const DlopOp& op = load_ops(
      {{"f() -> ()",
        [this](const DlopCall& call) {
          DlopOpResource* res = call.resource;
          const DlopGemm gemm{sizeof gemm, &x.dl, &x.dl, &product.dl, nullptr, 1, 0};
          const DlopConv conv{
              sizeof conv, DLOP_CONV_FORWARD, 0, &x.dl, &x.dl, &convolved.dl, nullptr, {1}, {0}, {1}, 1};
          const DlopActivate activate{sizeof activate, &x.dl, nullptr, &activated.dl, DLOP_ACTIVATION_RELU};
          const auto body = [](void* sum, int64_t begin, int64_t end) -> DlopStatus {
            return *static_cast<std::atomic<int64_t>*>(sum) += end - begin, DLOP_OK;
          };
          if (res->extension(res, "mine", 2) == this && res->extension(res, "mine", 1) == nullptr)
            asked.insert("extension");
          if (const DlopStatus status = res->gemm(res, &gemm)) return status;
          return res->conv(res, &conv) | res->activate(res, &activate) |
                 res->parallel_for(res, 100, 1, body, &covered) | call_with_same_tensors(call, "g");
        }},
       {"g() -> ()"}});

  Floats results() const {
    return {product.values[0], convolved.values[0], activated.values[0], static_cast<float>(covered)};
  }
};

TEST_F(Embedder, ReplacesEachServiceInItsOwnContextAlone) {
  host::BoundCall(host::Context(&services), op).run({}, {});
  EXPECT_EQ(asked, (std::set<std::string>{"activate", "call", "conv", "extension", "gemm", "parallel_for"}));
  EXPECT_EQ(results(), (Floats{-1, -1, -1, 0}));

  asked.clear();
  host::BoundCall(host::Context(), op).run({}, {});
  EXPECT_TRUE(asked.empty());
  EXPECT_EQ(results(), (Floats{9, 9, 3, 100}));
}

TEST_F(Embedder, PassesRequestsOn) {
  answer = DLOP_UNSUPPORTED;
  host::BoundCall(host::Context(&services), op).run({}, {});
  EXPECT_EQ(asked.size(), 6);
  EXPECT_EQ(results(), (Floats{9, 9, 3, 100}));
}

TEST_F(Embedder, FailsByName) {
  answer = DLOP_FAILED;
  EXPECT_EQ(error_of([&] { host::BoundCall(host::Context(&services), op).run({}, {}); }),
            "f: the context's gemm failed with status 1, and gave no reason");
}

}  // namespace

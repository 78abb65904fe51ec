#include <gtest/gtest.h>
#include <malloc.h>

#include <algorithm>
#include <numeric>
#include <random>

#include "array.h"
#include "script.h"

namespace {

using Tensors = std::vector<const DlopTensor*>;

// The first element of each tensor that the kernel last got, with -9 for an absent one.
struct Lists : testing::Test {
  Floats seen;
  host::BoundCall bound(const std::string& signature, const std::vector<DlopAttr>& attrs = {}) {
    const auto kernel = [this](const DlopCall& call) {
      seen.clear();
      for (const DlopTensor* input : std::span(call.inputs, call.num_inputs))
        seen.push_back(input != nullptr ? element(input, 0) : -9);
      return DLOP_OK;
    };
    return {host::Context(), load_op(signature, kernel), attrs};
  }
  static std::vector<Sizes> shapes_of(const DlopResult& result) {
    std::vector<Sizes> shapes;
    for (const DlopTensor* output : std::span(result.outputs, result.num_outputs))
      shapes.push_back(sizes_of(output->dl));
    return shapes;
  }
  Array one{{}, {1}};
  Array row{{2}, {2}};
  Array block{{3, 1}, {3}};
};

constexpr const char* kMixed =
    "f(xs: f32[each *S]+, k: f32[], ws: f32[each *S]+, b: f32[]?) -> (ys: f32[*S]+, t: f32[4], zs: f32[*S, "
    "5]+)";

TEST_F(Lists, MayStandAnywhereAndBeEmpty) {
  host::BoundCall call = bound(kMixed);
  const Arguments two({&row, &block, &one, &row, &block, nullptr});
  call.run(two);
  EXPECT_EQ(seen, (Floats{2, 3, 1, 2, 3, -9}));
  EXPECT_EQ(shapes_of(call.result()), (std::vector<Sizes>{{2}, {3, 1}, {4}, {2, 5}, {3, 1, 5}}));
  const Arguments none({&one, &one});
  call.run(none);
  EXPECT_EQ(seen, (Floats{1, 1}));
  EXPECT_EQ(shapes_of(call.result()), std::vector<Sizes>{{4}});
}

TEST_F(Lists, Refusals) {
  const auto refusal = [&](const char* signature, const Tensors& inputs) {
    return error_of([&] { bound(signature).run(Arguments(inputs)); });
  };
  EXPECT_EQ(refusal(kMixed, {&row, &row, &one, &row, nullptr}),
            "f: its 2 lists must have one length; got 3 tensors for them");
  EXPECT_EQ(refusal(kMixed, {&row, &block, &one, &row, &row, nullptr}),
            "f: 'ws[1]' must be f32[each *S=[3, 1]], with 2 dimensions; got f32[2]");
  EXPECT_EQ(refusal(kMixed, {&row, nullptr, &one, &row, &row, nullptr}),
            "f: the input 'xs[1]' is missing; it must be f32[each *S]");
  EXPECT_EQ(refusal(kMixed, {}), "f: the input 'k' is missing; it must be f32[]");
  EXPECT_EQ(refusal("f(xs: f32[each N]+, k: f32[]) -> ()", {&one}),
            "f: 'xs' must have a tensor or more; got none");
  EXPECT_EQ(refusal("f(xs: T[N]*) -> (y: T[N])", {}),
            "f: its lists must not be empty, since 'y' takes a size or its dtype from them");
}

TEST_F(Lists, AnAttributeMayCountTheOutputs) {
  const Sizes sizes{2, 0, 1};
  host::BoundCall call =
      bound("f(x: f32[N, M], sizes: int[]) -> (ys: f32[sizes, M]+(len(sizes))) where sum(sizes) == N",
            {host::attr("sizes", sizes)});
  const Arguments arguments({&block});
  call.run(arguments);
  EXPECT_EQ(shapes_of(call.result()), (std::vector<Sizes>{{2, 1}, {0, 1}, {1, 1}}));
  call.rebind({host::attr("sizes", Sizes{3})});
  call.run(arguments);
  EXPECT_EQ(shapes_of(call.result()), (std::vector<Sizes>{{3, 1}}));
  EXPECT_EQ(error_of([&] { call.run(Arguments({&block}, {nullptr, nullptr})); }),
            "f: it has 1 output; got 2");
}

// w[k] += g[k] reversed, entry after entry, which goes wrong if any g shares memory with any w.
DlopStatus add_reversed(const DlopCall& call) {
  const int length = call.num_inputs / 2;
  for (int k = 0; k < length; ++k) {
    const int64_t count = call.inputs[k]->dl.shape[0];
    for (int64_t i = 0; i < count; ++i)
      element(call.inputs[k], i) += element(call.inputs[length + k], count - 1 - i);
  }
  return DLOP_OK;
}

host::BoundCall optimiser() {
  return {host::Context(),
          load_op("f(ws: mut f32[each N]+, gs: f32[each N]+, lr: float = 1) -> ()", add_reversed)};
}

// Runs of one buffer, with lists on both sides of the length from which the host sorts them.
TEST(Overlaps, AgreeWithComparingEveryPair) {
  std::mt19937 random(5);  // NOLINT(bugprone-random-generator-seed)
  host::BoundCall call = optimiser();
  int refused = 0;
  for (int plan = 0; plan < 100; ++plan) {
    Sizes sizes(1 + plan % 20);
    for (int64_t& size : sizes) size = random() % 16 == 0 ? 40 : random() % 5;
    const size_t length = sizes.size();
    // The same shapes at other addresses, so that the plan is kept.
    for (int round = 0; round < 10; ++round) {
      Floats memory(40 + 8 * length * length);
      std::iota(memory.begin(), memory.end(), 0.0F);
      Sizes starts(2 * length);
      for (size_t k = 0; k < starts.size(); ++k) {
        const bool beside = k >= length && random() % 2 == 0;
        starts[k] = beside ? std::max<int64_t>(starts[random() % length] - random() % 4, 0)
                           : random() % (memory.size() - 40);
      }
      Floats expected = memory;
      std::vector<int> writes(memory.size());
      std::deque<Borrowed> tensors;
      Tensors inputs;
      for (size_t k = 0; k < starts.size(); ++k) {
        const int64_t size = sizes[k % length];
        inputs.push_back(&tensors.emplace_back(&memory[starts[k]], Sizes{size}));
        for (int64_t i = 0; k < length && i < size; ++i) {
          expected[starts[k] + i] += memory[starts[length + k] + size - 1 - i];
          ++writes[starts[k] + i];
        }
      }
      const bool clashes = std::ranges::max(writes) > 1;
      if (clashes) expected = memory;
      const std::string error = error_of([&] { call.run(inputs, {}); });
      ASSERT_TRUE(error.ends_with(clashes ? "are both written, so they must not share memory" : "no error"))
          << error;
      ASSERT_EQ(memory, expected) << "plan " << plan << ", round " << round;
      refused += clashes;
    }
  }
  EXPECT_GT(refused, 100);
  EXPECT_LT(refused, 700);
}

// Lists of pairs in one buffer, from its end to its start. Each g starts `gap` elements before its w.
struct ManyTensors {
  ManyTensors(int length, int gap) : memory(4 * static_cast<size_t>(length), 1) {
    for (const int start : {2, 2 - gap}) {
      for (int k = length - 1; k >= 0; --k)
        inputs.push_back(&tensors.emplace_back(&memory[4 * k + start], Sizes{2}));
    }
  }
  Floats memory;
  std::deque<Borrowed> tensors;
  Tensors inputs;
};

TEST(ManyTensors, AWarmCallAllocatesNothingThoughAScalarChanges) {
  host::BoundCall call = optimiser();
  const ManyTensors first(300, 2);
  const ManyTensors second(300, 2);
  const auto step = [&](int number) {
    call.rebind({host::attr("lr", 0.5 * number)});
    call.run((number % 2 == 0 ? first : second).inputs, {});
  };
  step(0);
  const size_t before = allocations_so_far();
  for (int number = 1; number < 6; ++number) step(number);
  EXPECT_EQ(allocations_so_far(), before);
  EXPECT_EQ((Floats{first.memory[2], second.memory.back()}), (Floats{4, 4}));
}

// Every g overlaps its w, so a search that compared each pair would take 10^10 steps.
TEST(ManyTensors, AHundredThousandTakeMemoryInProportion) {
  const auto bytes_for = [](int length) {
    const auto in_use = [] { return static_cast<int64_t>(mallinfo2().uordblks + mallinfo2().hblkhd); };
    host::BoundCall call = optimiser();
    const ManyTensors many(length, 1);
    const int64_t before = in_use();
    call.run(many.inputs, {});
    EXPECT_EQ(std::ranges::count(many.memory, 2), 2 * length);
    return in_use() - before;
  };
  EXPECT_LE(bytes_for(100'000), 12 * bytes_for(10'000));
}

}  // namespace

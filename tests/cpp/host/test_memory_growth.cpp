#include <gtest/gtest.h>
#include <malloc.h>

#include "array.h"
#include "script.h"

// AddressSanitizer has a heap of its own.
extern "C" [[gnu::weak]] size_t sanitizer_heap_bytes() asm("__sanitizer_get_current_allocated_bytes");

namespace {

int64_t heap_bytes() {
  if (sanitizer_heap_bytes != nullptr) return static_cast<int64_t>(sanitizer_heap_bytes());
  const struct mallinfo2 heap = mallinfo2();
  return static_cast<int64_t>(heap.uordblks + heap.hblkhd);
}

// How much more the heap holds after `count` steps than it did after the first `warm` of them.
int64_t growth_over(int64_t count, int64_t warm, const std::function<void(int64_t)>& step) {
  for (int64_t i = 0; i < warm; ++i) step(i);
  const int64_t before = heap_bytes();
  for (int64_t i = warm; i < count; ++i) step(i);
  return heap_bytes() - before;
}

TEST(MemoryGrowth, TheMeasureSeesALeak) {
  std::vector<std::unique_ptr<char>> leaked(10'000);
  EXPECT_GE(growth_over(10'000, 1000, [&](int64_t i) { leaked[i] = std::make_unique<char>(); }), 9'000);
}

// No shape and no attribute comes twice. The kernels leave the tensors alone, so these can be large.
TEST(MemoryGrowth, NoneOverAMillionCalls) {
  const auto outer = [](const DlopCall& call) {
    void* memory = nullptr;
    const DlopArguments arguments{sizeof arguments, call.inputs, call.outputs, 1, 1};
    return call.resource->workspace(call.resource, 64 * call.inputs[0]->dl.shape[0], &memory) |
           call.resource->call(call.resource, "inner", &arguments, call.attrs, 1);
  };
  host::BoundCall call(
      host::Context(),
      load_ops({{"outer(x: f32[M, K], p: float = 0) -> (y: f32[K, M])", outer, {.backward = "g"}},
                {"inner(x: f32[*A, K], p: float) -> (y: f32[K, *A])"},
                {"g(grad_y: f32[K, M], p: float) -> (grad_x: f32[M, K])"}}));
  Floats memory(2'000'000);
  Borrowed x(memory.data(), {1, 1});
  Borrowed y(memory.data() + 1'000'000, {1, 1});
  const Arguments forward({&x}, {&y});
  const Arguments gradients({&y}, {&x});
  const Arguments wrong({&x, &x});
  const int64_t growth = growth_over(1'000'000, 2000, [&](int64_t i) {
    x.sizes[0] = y.sizes[1] = 1 + i % 1000;
    x.sizes[1] = y.sizes[0] = 1 + i / 1000;
    call.rebind({host::attr("p", i)});
    call.run(forward);
    if (i % 10 == 0) call.run_backward(forward, gradients);
    if (i % 100 == 0) dlop_error_free(dlop_run(call.get(), &wrong));
  });
  EXPECT_LT(growth, 4096);
}

// Each new shape needs a plan of dlop's, and may need one of oneDNN's, which keeps the latest 1,024.
TEST(MemoryGrowth, NoneOverManyShapesOfGemm) {
  host::Context context;
  context.set(DLOP_SETTING_THREADS, 1);
  host::BoundCall call(context, *host::load(GEMM_RELU_PLUGIN, DLOP_LOAD_REPLACE).ops[0]);
  Array a({25, 25}), b({25, 32}), y({25, 32});
  const int64_t growth = growth_over(3000, 1500, [&](int64_t i) {
    const int64_t shape = i * 7919 % 20'000;
    a.sizes[0] = y.sizes[0] = 1 + shape % 25;
    a.sizes[1] = b.sizes[0] = 1 + shape / 25 % 25;
    b.sizes[1] = y.sizes[1] = 1 + shape / 625;
    call.run({&a, &b}, {&y});
    ASSERT_EQ(y.values[0], a.sizes[1]);
  });
  EXPECT_LT(growth, 1 << 20);
}

}  // namespace

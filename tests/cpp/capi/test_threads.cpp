// These also run under ThreadSanitizer, so their context has a plain thread pool in place of OpenMP.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <condition_variable>
#include <future>
#include <latch>
#include <mutex>
#include <queue>
#include <thread>

#include "array.h"
#include "script.h"

namespace {

constexpr int kCallers = 16;

class Pool {
 public:
  Pool() {
    for (std::jthread& worker : workers_)
      worker = std::jthread([this](const std::stop_token& stop) { work(stop); });
  }

  DlopServices services() { return {.struct_size = sizeof(DlopServices), .user = this, .parallel_for = run}; }
  int loops() const { return loops_; }

 private:
  static DlopStatus run(void* user, int64_t count, int64_t, DlopRangeBody body, void* context) {
    Pool& pool = *static_cast<Pool*>(user);
    pool.loops_.fetch_add(1, std::memory_order_relaxed);
    std::packaged_task<DlopStatus()> second_half([=] { return body(context, count / 2, count); });
    std::future<DlopStatus> second = second_half.get_future();
    {
      const std::scoped_lock lock(pool.mutex_);
      pool.tasks_.push(std::move(second_half));
    }
    pool.waiting_.notify_one();
    const DlopStatus first = body(context, 0, count / 2);
    return std::max(first, second.get());
  }

  void work(const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    while (waiting_.wait(lock, stop, [&] { return !tasks_.empty(); })) {
      auto task = std::move(tasks_.front());
      tasks_.pop();
      lock.unlock();
      task();
      lock.lock();
    }
  }

  std::atomic<int> loops_ = 0;
  std::mutex mutex_;
  std::condition_variable_any waiting_;
  std::queue<std::packaged_task<DlopStatus()>> tasks_;
  std::array<std::jthread, 4> workers_;
};

struct Threads : testing::Test {
  // Starts `count` threads at once, and waits for them.
  static void together(int count, const std::function<void(int)>& work) {
    std::latch start(count);
    std::vector<std::jthread> threads(count);
    for (int i = 0; i < count; ++i) threads[i] = std::jthread([&, i] { start.arrive_and_wait(), work(i); });
  }

  Pool pool;
  const DlopServices services = pool.services();
  host::Context context{&services};
};

DlopStatus square_by_name(const DlopCall& call) {
  void* memory = nullptr;
  if (const DlopStatus status = call.resource->workspace(call.resource, 2 << 20, &memory)) return status;
  *static_cast<char*>(memory) = 1;
  const DlopArguments arguments{sizeof arguments, call.inputs, call.outputs, 1, 1};
  return call.resource->call(call.resource, "basics.square", &arguments, nullptr, 0);
}

// The callers share a context and its spare memory, and call by name a library that is being replaced.
TEST_F(Threads, SixteenCallWhileOthersLoad) {
  const DlopOp& square = host::find_op(host::load(BASICS_PLUGIN, DLOP_LOAD_REPLACE), "square");
  const DlopOp& outer = load_ops({{"f(x: f32[N]) -> (y: f32[N])", square_by_name, {.draws = 1}}});
  constexpr int kRounds = 30;
  std::atomic<int> right = 0;
  together(kCallers + 4, [&](int thread) {
    host::BoundCall call(context, outer);
    host::BoundCall differentiated(context, square);
    for (int i = 1; i <= kRounds; ++i) {
      if (thread >= kCallers) {
        const auto copy = scratch_path("basics" + std::to_string(thread * kRounds + i) + ".so");
        std::filesystem::copy_file(BASICS_PLUGIN, copy);
        host::load(copy, DLOP_LOAD_REPLACE);
        load_op("f() -> ()");
        context.set(DLOP_SETTING_DETERMINISTIC, i % 2);
        continue;
      }
      const int size = i % 10 == 0 ? 100'000 : i;  // a large one is staged by the pool
      auto value = static_cast<float>(thread);
      const Borrowed x(&value, {size}, {0});
      const Array y({size});
      call.run({&x}, {&y});
      const Array grad({size});
      differentiated.run_backward(Arguments({&x}), Arguments({&y}, {&grad}));
      const bool both =
          y.values == Floats(size, value * value) && grad.values == Floats(size, 2 * value * value * value);
      right.fetch_add(both ? 1 : 0, std::memory_order_relaxed);
    }
  });
  EXPECT_EQ(right, kCallers * kRounds);
  EXPECT_EQ(context.next_key(0).offset, 4 * kCallers * kRounds);
  EXPECT_GT(pool.loops(), 0);
}

TEST_F(Threads, LoadOneFileOnce) {
  const auto file = new_plugin_file();
  int entries = 0;
  const Entry define = entry_of({{"f() -> ()"}});
  std::array<const DlopLibrary*, kCallers> libraries{};
  together(kCallers, [&](int thread) {
    libraries[thread] =
        &load_entry([&](DlopRegistrar* registrar) { return ++entries, define(registrar); }, file);
  });
  EXPECT_EQ(entries, 1);
  EXPECT_EQ(std::ranges::count(libraries, libraries[0]), kCallers);
}

TEST_F(Threads, RangesFailAtOnce) {
  const DlopOp& op = load_op("f() -> ()", [](const DlopCall& call) {
    const auto body = [](void* resource, int64_t, int64_t) {
      auto* res = static_cast<DlopOpResource*>(resource);
      return res->fail(res, DLOP_FAILED, "every range has the same long complaint");
    };
    return call.resource->parallel_for(call.resource, 2, 1, body, call.resource);
  });
  together(kCallers, [&](int) {
    host::BoundCall call(context, op);
    for (int i = 0; i < 20; ++i) {
      EXPECT_EQ(error_of([&] { call.run({}, {}); }), "f: every range has the same long complaint");
    }
  });
}

}  // namespace

#include <gtest/gtest.h>

#include <array>
#include <atomic>

#include "array.h"
#include "script.h"

namespace {

// Calls `item(i)` for each i below `count`, through the resource.
DlopStatus for_each(DlopOpResource* res, int64_t count, std::function<DlopStatus(int64_t)> item) {
  const auto body = [](void* context, int64_t begin, int64_t end) {
    DlopStatus status = DLOP_OK;
    while (begin < end && status == DLOP_OK) status = (*static_cast<decltype(item)*>(context))(begin++);
    return status;
  };
  return res->parallel_for(res, count, 1, body, &item);
}

struct ParallelFor : testing::Test {
  ParallelFor() { context.set(DLOP_SETTING_THREADS, 3); }

  DlopStatus visit_row(DlopOpResource* res, int64_t row) {
    return for_each(res, 8, [&](int64_t column) { return ++visits[row * 8 + column], DLOP_OK; });
  }
  Sizes counts() const { return {visits.begin(), visits.end()}; }

  host::Context context;
  std::array<std::atomic<int64_t>, 64> visits{};
};

TEST_F(ParallelFor, NestsWithinAKernel) {
  const DlopOp& op = load_op("f() -> ()", [&](const DlopCall& call) {
    return for_each(call.resource, 8, [&](int64_t row) { return visit_row(call.resource, row); });
  });
  host::BoundCall(context, op).run({}, {});
  EXPECT_EQ(counts(), Sizes(64, 1));
}

TEST_F(ParallelFor, NestsWhenAnEmbedderRunsOpsInParallel) {
  const DlopOp& inner = load_op("f(row: int) -> ()", [&](const DlopCall& call) {
    return visit_row(call.resource, call.attrs[0].as.i);
  });
  const DlopOp& outer = load_op("f() -> ()", [&](const DlopCall& call) {
    return for_each(call.resource, 8, [&](int64_t row) {
      return host::BoundCall(context, inner, {host::attr("row", row)}).run({}, {}), DLOP_OK;
    });
  });
  host::BoundCall(context, outer).run({}, {});
  EXPECT_EQ(counts(), Sizes(64, 1));
}

TEST_F(ParallelFor, ItsBodyIsRefusedTheOtherServicesAtAnyCount) {
  const Array x({1});
  const std::function<DlopStatus(DlopOpResource*)> services[] = {
      [](DlopOpResource* res) {
        void* memory = nullptr;
        return res->workspace(res, 1, &memory);
      },
      [&](DlopOpResource* res) { return res->copy(res, &x.dl, &x.dl); }};
  for (const auto& service : services) {
    int64_t count = 0;
    host::BoundCall call(context, load_op("f() -> ()", [&](const DlopCall& made) {
                           const DlopStatus status = for_each(
                               made.resource, count, [&](int64_t) { return service(made.resource); });
                           return status != DLOP_OK ? status : service(made.resource);
                         }));
    for (const int items : {1, 100}) {
      count = items;
      EXPECT_EQ(error_of([&] { call.run({}, {}); }),
                "f: its kernel used its resource in the body of a parallel_for; take workspace and call "
                "helpers before or after the loop");
    }
    count = 0;
    EXPECT_EQ(error_of([&] { call.run({}, {}); }), "no error");
  }
}

}  // namespace

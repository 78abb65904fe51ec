// The tests of running out of memory are only as good as their means of seeing a leak.
#include <gtest/gtest-spi.h>
#include <gtest/gtest.h>
#include <malloc.h>

#include <algorithm>
#include <cstdlib>
#include <memory>

#include "allocation_counter.h"
#include "shortage.h"

namespace {

TEST(Shortage, AlignedBlocksCountUntilTheyAreFreed) {
  void* blocks[3] = {};
  const auto take = [&] {
    ASSERT_EQ(posix_memalign(&blocks[0], 64, 64), 0);
    blocks[1] = std::aligned_alloc(64, 64);
    blocks[2] = memalign(64, 64);
  };
  const auto give_back = [&] { std::ranges::for_each(blocks, std::free); };
  EXPECT_EQ(blocks_left_by(take), 3);
  give_back();
  EXPECT_EQ(blocks_left_by([&] { take(), give_back(); }), 0);
}

// How many complaints a scenario gets that leaks a block as it fails, as it succeeds, or both.
int complaints(bool on_failure, bool on_success) {
  std::vector<std::unique_ptr<char>> leaked;
  leaked.reserve(1000);
  testing::TestPartResultArray results;
  const testing::ScopedFakeTestPartResultReporter reporter(&results);
  fail_each_allocation([&](const dlop::host::Context&, const Attempt& attempt) {
    DlopContext* context = nullptr;
    const bool made = attempt([&] { return dlop_context_create(nullptr, &context); });
    dlop_context_free(context);
    if (made ? on_success : on_failure) leaked.push_back(std::make_unique<char>());
  });
  return results.size();
}

TEST(Shortage, ALeakIsSeenOnEitherPathOrOnBoth) {
  EXPECT_EQ(complaints(false, false), 0);
  EXPECT_GT(complaints(true, false), 0);
  EXPECT_GT(complaints(false, true), 0);
  EXPECT_GT(complaints(true, true), 0);
}

}  // namespace

// oneDNN calls these only when something has gone wrong, so no helper's test reaches them.
#include <gtest/gtest.h>

#include <cstring>
#include <memory>

#include "../../../src/backend/cpu/onednn/substitutes.cpp"  // NOLINT(bugprone-suspicious-include)

namespace {

TEST(Substitutes, AnExceptionLivesUntilItsLastRelease) {
  auto payload = std::make_shared<int>();
  const std::weak_ptr<int> watched = payload;
  std::exception_ptr first = std::make_exception_ptr(std::move(payload));
  // As oneDNN copies one: the pointer's bytes, and then the count.
  std::exception_ptr second;
  std::memcpy(static_cast<void*>(&second), &first, sizeof first);  // NOLINT(bugprone-undefined-*)
  dlop_retain_exception(second);

  dlop_release_exception(first);
  EXPECT_FALSE(first);
  EXPECT_FALSE(watched.expired());
  dlop_release_exception(second);
  EXPECT_TRUE(watched.expired());
}

TEST(Substitutes, ABadLengthThrows) {
  EXPECT_THROW(dlop_throw_bad_array_length(), std::bad_array_new_length);
}

}  // namespace

#include "shortage.h"

#include <gtest/gtest.h>

#include <cstdlib>

#include "allocation_counter.h"

namespace {

namespace host = dlop::host;

alignas(64) char output_memory[1 << 18];
size_t output_bytes = 0;
int blocks_lent = 0;

const DlopServices kLender{.struct_size = sizeof kLender,
                           .allocate = [](void*, DLDevice, void*, size_t bytes, void** memory) -> DlopStatus {
                             *memory = std::aligned_alloc(64, bytes);
                             if (*memory == nullptr) return DLOP_OUT_OF_MEMORY;
                             return ++blocks_lent, DLOP_OK;
                           },
                           .release = [](void*, DLDevice, void*, void* memory) -> DlopStatus {
                             std::free(memory);
                             return --blocks_lent, DLOP_OK;
                           }};

bool attempt(const std::function<DlopError*()>& call, Shortage& shortage, bool retries) {
  set_shortage(&shortage);
  DlopError* error = call();
  set_shortage(nullptr);
  if (error == nullptr) return true;
  EXPECT_GT(shortage.asked, shortage.first) << dlop_error_message(error);
  EXPECT_EQ(dlop_error_status(error), DLOP_OUT_OF_MEMORY) << dlop_error_message(error);
  EXPECT_STRNE(dlop_error_message(error), "");
  dlop_error_free(error);
  if (retries) host::check(call());
  return retries;
}

}  // namespace

void fail_each_allocation(const std::function<void(const host::Context&, const Attempt&)>& scenario,
                          Keeps keeps) {
  for (const DlopServices* services : {static_cast<const DlopServices*>(nullptr), &kLender}) {
    int failures = 0;
    // Gives the allocations that are left behind.
    const auto play = [&](Shortage& shortage, bool retries) {
      output_bytes = 0;
      const ptrdiff_t left = blocks_left_by([&] {
        host::Context context(services);
        context.set(DLOP_SETTING_THREADS, 1);
        scenario(context, [&](const auto& call) {
          const bool done = attempt(call, shortage, retries);
          failures += done ? 0 : 1;
          return done;
        });
      });
      EXPECT_EQ(blocks_lent, 0);
      return left;
    };

    Shortage never{SIZE_MAX};
    play(never, false);  // opens modules, and fills the caches of the process
    never.asked = 0;
    const ptrdiff_t kept = play(never, false);
    EXPECT_TRUE(kept == 0 || keeps == Keeps::Library) << "with enough memory, it leaks " << kept << " blocks";
    for (size_t first = 0; first < never.asked && !testing::Test::HasFailure(); ++first) {
      for (const bool lasts : {false, true}) {
        SCOPED_TRACE(testing::Message() << "allocation " << first << (lasts ? " and all later" : " alone"));
        Shortage once{first, lasts};
        EXPECT_EQ(play(once, true), kept);
        Shortage again{first, lasts};
        EXPECT_LE(play(again, false), kept);
      }
    }
    EXPECT_TRUE(failures > 0 || testing::Test::HasFailure()) << "no call ran out of memory";
  }
}

DlopStatus allocate_scarce(DLTensor* tensor) {
  size_t bytes = tensor->dtype.bits / 8;
  for (int i = 0; i < tensor->ndim; ++i) bytes *= tensor->shape[i];
  if (!may_allocate() || output_bytes + bytes > sizeof output_memory) return DLOP_OUT_OF_MEMORY;
  tensor->data = output_memory + output_bytes;
  output_bytes += (bytes + 63) / 64 * 64;
  return DLOP_OK;
}

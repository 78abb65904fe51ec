#include <gtest/gtest.h>

#include <numeric>

#include "array.h"
#include "script.h"

namespace {

// Convolves channels-last tensors in a context whose `conv` looks at each request and passes it on. It gives
// the strides between channels that this saw.
Sizes strides_seen(uint64_t flags) {
  Sizes seen;
  const DlopServices services{.struct_size = sizeof services,
                              .user = &seen,
                              .conv = [](void* user, DlopOpResource*, const DlopConv* conv) -> DlopStatus {
                                *static_cast<decltype(seen)*>(user) = {conv->x->strides[1],
                                                                       conv->y->strides[1]};
                                return DLOP_UNSUPPORTED;
                              },
                              .flags = flags};
  host::BoundCall call(host::Context(&services), *host::load(CONV_RELU_PLUGIN, DLOP_LOAD_REPLACE).ops[0]);
  Floats in(6), out(6);
  std::iota(in.begin(), in.end(), 1);
  const Borrowed x(in.data(), {1, 2, 1, 3}, {6, 1, 6, 2});
  const Borrowed y(out.data(), {1, 2, 1, 3}, {6, 1, 6, 2});
  const Array swap({2, 2, 1, 1}, {0, 1, 1, 0});
  call.run(Arguments({&x, &swap}, {&y}));
  EXPECT_EQ(out, (Floats{2, 1, 4, 3, 6, 5}));
  return seen;
}

TEST(ChannelsLast, NeverReachesAnEmbeddersService) {
  EXPECT_EQ(strides_seen(0), (Sizes{3, 3}));
  EXPECT_EQ(strides_seen(DLOP_SERVICES_NOT_FOR_CPU), Sizes{});
}

// The most workspace that a convolution of 4 MB asks for at once.
size_t most_workspace(const Sizes& strides) {
  size_t most = 0;
  const DlopServices services{
      .struct_size = sizeof services,
      .user = &most,
      .allocate = [](void* user, DLDevice, void*, size_t bytes, void**) -> DlopStatus {
        *static_cast<size_t*>(user) = std::max(*static_cast<size_t*>(user), bytes);
        return DLOP_UNSUPPORTED;
      },
      .release = [](void*, DLDevice, void*, void*) -> DlopStatus { return DLOP_OK; }};
  host::Context context(&services);
  context.set(DLOP_SETTING_THREADS, 1);
  host::BoundCall call(context, *host::load(CONV_RELU_PLUGIN, DLOP_LOAD_REPLACE).ops[0]);
  Floats in(1 << 20, 1), out(1 << 20);
  const Borrowed x(in.data(), {4, 64, 64, 64}, strides), y(out.data(), {4, 64, 64, 64}, strides);
  const Array w({64, 64, 1, 1}, Floats(4096, 1));
  call.run(Arguments({&x, &w}, {&y}));
  EXPECT_EQ(out, Floats(1 << 20, 64));
  return most;
}

TEST(ChannelsLast, IsNotCopied) {
  EXPECT_LT(most_workspace({1 << 18, 1, 1 << 12, 64}), 1 << 20);
  EXPECT_EQ(most_workspace({1 << 18, 64, 1 << 12, 1}), 4 << 20);
}

}  // namespace

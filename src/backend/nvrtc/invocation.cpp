#include "backend/nvrtc/invocation.h"

#include <bit>

#include "backend/walk.h"

namespace dlop::impl::nvrtc {
namespace {

using expr::Access;

Access find_access(const DLTensor& tensor, const cpu::LoopNest& loops, int64_t width) {
  const cpu::Loop& inner = loops.inner();
  if (loops.depth() > 1 && inner.size % width != 0) return Access::kEach;
  if (inner.from == 0) return Access::kRepeated;
  bool aligned = inner.from == 1 && reinterpret_cast<uintptr_t>(tensor.data) % expr::kPacketBytes == 0;
  for (int i = 0; i < loops.depth() - 1; ++i) aligned = aligned && loops[i].from % width == 0;
  return aligned ? Access::kPacket : Access::kEach;
}

}  // namespace

void Invocation::describe(const DlopElementwise& function, const ElementwiseRequest& request) {
  const Walk walk(*request.leader);
  const int64_t count = walk.count();
  variant.dtype = request.leader->dtype;
  variant.wide_index = count > INT32_MAX;
  variant.tensors.clear();

  const int64_t width = expr::kPacketBytes / element_bytes(variant.dtype);
  const int64_t span = width * expr::kPacketsPerThread * expr::kBlockThreads;
  const int64_t all_blocks = count / span + cpu::divide_up(count % span, expr::kBlockThreads);
  if (all_blocks > INT32_MAX) fail(DLOP_UNSUPPORTED, "{} elements are too many for one CUDA kernel", count);
  blocks = static_cast<unsigned>(all_blocks);
  words.assign({count, count / span});
  for (const double attr : std::span(request.attrs, function.num_attrs)) {
    words.push_back(variant.dtype == kF64 ? std::bit_cast<int64_t>(attr)
                                          : std::bit_cast<uint32_t>(static_cast<float>(attr)));
  }

  cpu::LoopNest loops;
  for (const DLTensor* tensor : request.tensors) {
    if (tensor == nullptr) {
      variant.tensors.push_back({Access::kAbsent, 0});
      continue;
    }
    walk.find_loops(*tensor, loops);
    variant.tensors.push_back({find_access(*tensor, loops, width), loops.depth()});
    words.push_back(reinterpret_cast<intptr_t>(tensor->data));
    for (int i = 0; i < loops.depth(); ++i) words.push_back(loops[i].size);
    for (int i = 0; i < loops.depth(); ++i) words.push_back(loops[i].from);
  }
}

}  // namespace dlop::impl::nvrtc

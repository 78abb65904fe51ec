#include "backend/nvrtc/row_invocation.h"

#include <bit>

namespace dlop::impl::nvrtc {
namespace {

using cpu::divide_up;

constexpr int64_t kMostGroups = 1 << 24;
// Groups with scratch in the device's memory are few, so that it stays small beside the inputs.
constexpr int64_t kMostGroupsWithScratch = 2048;
constexpr int64_t kMostThreadsWithScratch = 1 << 18;
constexpr int64_t kRowsPerScratch = 4;

// Each thread gets several packets of a row, but no fewer than eight threads read side by side.
int group_for(int64_t packets) {
  const int64_t threads =
      std::max(std::min<int64_t>(packets, 8), divide_up(packets, expr::kRowPacketsPerThread));
  return static_cast<int>(std::bit_ceil(std::clamp<uint64_t>(threads, 1, 1024)));
}

}  // namespace

void RowInvocation::describe(Launch& launch, const RowRequest& request) {
  const expr::Body& body = schedule.body;
  enum Word { kPhase, kRows, kGroups, kScratch, kApart, kFault };
  words.assign({0, request.rows, 0, 0, 0, reinterpret_cast<intptr_t>(request.fault)});
  const auto add_scratch = [&](int64_t length) {
    const int64_t offset = words[kApart];
    words[kApart] += divide_up(length, expr::kPacketBytes) * expr::kPacketBytes;
    words.push_back(offset);
  };
  for (const expr::Id length : schedule.buffers) add_scratch(static_cast<int64_t>(request.values[length]));
  for (const expr::Id node : uniforms) words.push_back(std::bit_cast<int64_t>(request.values[node]));

  variant.is_f64 = request.is_f64;
  variant.tensors.clear();
  starts.resize(1);
  for (size_t i = 0; i < request.tensors.size(); ++i) {
    const RowTensor& tensor = request.tensors[i];
    variant.tensors.push_back({tensor.dtype, tensor.dtype.bits != 0 ? tensor.batch.depth() : 0});
    if (tensor.dtype.bits == 0) continue;
    const expr::Tensor& role = body.tensor(i);
    const auto totals = static_cast<int64_t>(!role.is_summed ? 0
                                             : role.is_row   ? request.values[body.graph[role.node].length]
                                                             : 1);
    words.insert(words.end(), {reinterpret_cast<intptr_t>(tensor.data), tensor.stride});
    add_scratch(totals);
    for (int d = 0; d < tensor.batch.depth(); ++d) words.push_back(tensor.batch[d].size);
    for (int d = 0; d < tensor.batch.depth(); ++d) words.push_back(tensor.batch[d].from);
    if (totals > 0)
      starts.push_back({static_cast<int64_t>(i - body.inputs.size() + 1),
                        static_cast<unsigned>(divide_up(totals, expr::kColumnsPerBlock))});
  }

  variant.wide_index = request.longest > INT32_MAX;
  variant.group = group_for(divide_up(request.longest, variant.width()));
  const int64_t element = request.is_f64 ? 8 : 4;
  const int64_t of_block = words[kApart] * (variant.threads() / variant.group);
  const bool is_shared = of_block > 0 && of_block * element <= expr::kMostSharedBytes;
  variant.shared = is_shared ? static_cast<int>(std::bit_ceil<uint64_t>(of_block)) : 0;

  // Totals outlast their block.
  const bool needs_memory = starts.size() > 1 || (of_block > 0 && !is_shared);
  const int64_t most =
      needs_memory ? std::min(kMostGroupsWithScratch, kMostThreadsWithScratch / variant.group) : kMostGroups;
  words[kGroups] = std::clamp<int64_t>(request.rows / (of_block > 0 ? kRowsPerScratch : 1), 1, most);
  if (needs_memory)
    words[kScratch] = reinterpret_cast<intptr_t>(launch.workspace(words[kGroups] * words[kApart] * element));
  starts[0] = {0, static_cast<unsigned>(divide_up(words[kGroups] * variant.group, variant.threads()))};
}

}  // namespace dlop::impl::nvrtc

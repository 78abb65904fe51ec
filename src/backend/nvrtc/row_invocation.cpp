#include "backend/nvrtc/row_invocation.h"

#include <bit>

namespace dlop::impl::nvrtc {
namespace {

using cpu::divide_up;

constexpr int64_t kMostGroups = 1 << 24;
// Groups with scratch are few, so that it stays small beside the inputs.
constexpr int64_t kMostGroupsWithScratch = 2048;
constexpr int64_t kRowsPerScratch = 4;
// The longest rows that a warp takes. With scratch, blocks make up for the fewer groups.
constexpr int64_t kWarpRow = 1024;
constexpr int64_t kWarpRowWithScratch = 256;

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

  const bool has_scratch = words[kApart] > 0;
  variant.group = request.longest <= (has_scratch ? kWarpRowWithScratch : kWarpRow) ? expr::kWarpThreads
                                                                                    : expr::kBlockThreads;
  words[kGroups] = has_scratch
                       ? std::clamp<int64_t>(request.rows / kRowsPerScratch, 1, kMostGroupsWithScratch)
                       : std::clamp<int64_t>(request.rows, 1, kMostGroups);
  if (has_scratch)
    words[kScratch] = reinterpret_cast<intptr_t>(
        launch.workspace(words[kGroups] * words[kApart] * (request.is_f64 ? 8 : 4)));
  starts[0] = {0, static_cast<unsigned>(divide_up(words[kGroups] * variant.group, expr::kBlockThreads))};
}

}  // namespace dlop::impl::nvrtc

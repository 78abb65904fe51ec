// The product of queries and keys, which a KV cache must feed with more keys than queries.
#include <dlop/plugin.hpp>

namespace {

void scores(dlop::Input q, dlop::Input k, float scale, dlop::Output y) {
  const int64_t length = q.size(2), width = q.size(3);
  for (int64_t at = 0; at < y.numel(); ++at) {
    const int64_t row = at / length, head = row / length;
    double sum = 0;
    for (int64_t i = 0; i < width; ++i)
      sum += double{q.data<float>()[row * width + i]} *
             k.data<float>()[(head * width + i) * length + at % length];
    y.data<float>()[at] = static_cast<float>(sum * scale);
  }
}

}  // namespace

DLOP_LIBRARY(attention_scores, lib) {
  lib.def("scores(q: f32[B, H, S, D], k: f32[B, H, D, S], scale: float) -> (y: f32[B, H, S, S])")
      .compute<scores>();
}

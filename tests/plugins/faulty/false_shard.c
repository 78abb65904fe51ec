#include "faulty.h"

static int64_t length(const DlopCall* call) { return count(call->inputs[0]); }

static float sum(const DlopCall* call) {
  float total = 0;
  for (int64_t i = 0; i < length(call); ++i) total += input(call, 0)[i];
  return total;
}

static DlopStatus biased(const DlopCall* call) {
  *output(call, 0) = sum(call) + *input(call, 1);
  return DLOP_OK;
}

/* The square of a sum is not the sum of the squares. */
static DlopStatus squared(const DlopCall* call) {
  *output(call, 0) = sum(call) * sum(call);
  return DLOP_OK;
}

static DlopStatus scaled(const DlopCall* call) {
  *output(call, 0) = sum(call) * *input(call, 1);
  return DLOP_OK;
}

static DlopStatus total(const DlopCall* call) {
  *output(call, 0) = sum(call);
  return DLOP_OK;
}

/* Each row's running sum. Its rows shard, and its columns do not. */
static DlopStatus scan(const DlopCall* call) {
  const int64_t columns = call->inputs[0]->dl.shape[1];
  for (int64_t i = 0; i < length(call); ++i)
    output(call, 0)[i] = input(call, 0)[i] + (i % columns > 0 ? output(call, 0)[i - 1] : 0);
  return DLOP_OK;
}

/* As `biased_backward` would be: every slice has the whole gradient of the bias. */
static DlopStatus spread(const DlopCall* call) {
  for (int64_t i = 0; i < length(call); ++i) output(call, 0)[i] = *input(call, 1);
  *output(call, 1) = *input(call, 1);
  return DLOP_OK;
}

static DlopStatus number(const DlopCall* call) {
  for (int64_t i = 0; i < length(call); ++i) input(call, 0)[i] = (float)i;
  return DLOP_OK;
}

/* It is right but for an empty slice. */
static DlopStatus never_empty(const DlopCall* call) {
  *output(call, 0) = length(call) > 0 ? sum(call) : 1;
  return DLOP_OK;
}

PLUGIN({"biased(x: f32[K], bias: f32[]) -> (y: f32[]) where shard K", biased},
       {"squared(x: f32[K]) -> (y: f32[]) where shard K", squared},
       {"blocks(x: f32[K]) -> (y: f32[]) where K % 8 == 0, shard K", squared},
       {"scaled(x: f32[K], scale: f32[]) -> (y: f32[]) where shard K once scale", scaled},
       {"total(x: f32[K]) -> (y: f32[]) where shard K once y", total},
       {"scan(x: f32[M, N]) -> (y: f32[M, N]) where shard M, shard N", scan},
       {"spread(x: f32[K], grad_y: f32[]) -> (grad_x: f32[K], grad_bias: f32[]) where shard K", spread},
       {"number(x: mut f32[N]) -> () where shard N", number},
       {"never_empty(x: f32[K]) -> (y: f32[]) where shard K", never_empty})

/* Unlike its neighbours, this has faults of many kinds: one or two for each feature of ../real.cpp. */
#include <string.h>

#include "faulty.h"

static void copy_entry(const DlopCall* call, int entry, int64_t elements) {
  for (int64_t i = 0; i < elements; ++i) output(call, entry)[i] = input(call, entry)[i];
}

/* It takes every entry to be as long as the first. */
static DlopStatus first_size(const DlopCall* call) {
  const int length = call->num_inputs / 2;
  for (int k = 0; k < length; ++k) {
    for (int64_t i = 0; i < count(call->inputs[0]); ++i) input(call, k)[i] -= input(call, length + k)[i];
  }
  return DLOP_OK;
}

static DlopStatus first_dimension(const DlopCall* call) {
  for (int k = 0; k < call->num_inputs; ++k) {
    const DlopTensor* x = call->inputs[k];
    copy_entry(call, k, x->dl.ndim > 1 && count(x) > 0 ? x->dl.shape[0] : count(x));
  }
  return DLOP_OK;
}

static DlopStatus one_batch(const DlopCall* call) {
  for (int k = 0; k < call->num_inputs && k < 64; ++k) copy_entry(call, k, count(call->inputs[k]));
  return DLOP_OK;
}

static DlopStatus never_empty(const DlopCall* call) {
  *output(call, 0) = 0;
  return call->num_inputs > 0 ? DLOP_OK : DLOP_FAILED;
}

static DlopStatus two_parts(const DlopCall* call) {
  for (int k = 0; k < call->num_outputs && k < 2; ++k) *output(call, k) = *input(call, 0);
  return DLOP_OK;
}

static DlopStatus reads_none(const DlopCall* call) {
  return strlen(call->attrs[0].as.string) ? copy(call) : DLOP_FAILED;
}
static DlopStatus only_none(const DlopCall* call) {
  return call->attrs[0].type == 0 ? copy(call) : DLOP_FAILED;
}

/* It looks one channel ahead, which is past the end for the last pixel. */
static DlopStatus next_channel(const DlopCall* call) {
  const int ahead = call->inputs[0]->dl.shape[1] > 1 && call->inputs[0]->dl.shape[2] > 1;
  for (int64_t i = 0; i < count(call->inputs[0]); ++i) output(call, 0)[i] = input(call, 0)[i + ahead];
  return DLOP_OK;
}

static float* element(const DlopTensor* tensor, int64_t index) {
  float* at = tensor->dl.data;
  for (int dim = tensor->dl.ndim - 1; dim >= 0; index /= tensor->dl.shape[dim--])
    at += index % tensor->dl.shape[dim] * tensor->dl.strides[dim];
  return at;
}

/* Its fast path takes the output to be channels-last whenever the input is. */
static DlopStatus trusts_like(const DlopCall* call) {
  const int64_t *shape = call->inputs[0]->dl.shape, *strides = call->inputs[0]->dl.strides;
  if (strides[1] == 1 && strides[2] == shape[1] && strides[0] == shape[1] * shape[2] && strides[0] > 3)
    return copy(call);
  for (int64_t i = 0; i < count(call->inputs[0]); ++i)
    *element(call->outputs[0], i) = *element(call->inputs[0], i);
  return DLOP_OK;
}

/* It spoils one element by its place, in calls so large that not every entry is run alone. */
static DlopStatus by_position(const DlopCall* call) {
  const DLTensor* x = &call->inputs[0]->dl;
  copy(call);
  if (x->ndim == 2 && count(call->inputs[0]) > 32 && x->shape[1] > 1) output(call, 0)[1] = 0;
  return DLOP_OK;
}

static DlopStatus square_in_place(const DlopCall* call) {
  for (int64_t i = 0; i < count(call->inputs[0]); ++i) input(call, 0)[i] *= input(call, 0)[i];
  return DLOP_OK;
}

static DlopStatus twice_the_product(const DlopCall* call) {
  for (int64_t i = 0; i < count(call->inputs[0]); ++i)
    output(call, 0)[i] = 2 * input(call, 0)[i] * input(call, 1)[i];
  return DLOP_OK;
}

static DlopStatus copies(const DlopCall* call) {
  for (int k = 0; k < call->num_inputs; ++k) copy_entry(call, k, count(call->inputs[k]));
  return DLOP_OK;
}

static DlopStatus first_gradient(const DlopCall* call) {
  for (int k = 0; k < call->num_inputs; ++k) {
    for (int64_t i = 0; i < count(call->inputs[k]); ++i) output(call, k)[i] = k == 0 ? input(call, k)[i] : 0;
  }
  return DLOP_OK;
}

static DlopStatus early(const DlopCall* call) {
  *output(call, 0) = *input(call, 0) * *input(call, 1);
  for (int k = 0; k < 2; ++k) {
    if (call->outputs[1 + k]) *output(call, 1 + k) = *input(call, 1 - k);
  }
  return DLOP_OK;
}

static DlopStatus early_backward(const DlopCall* call) {
  for (int k = 0; k < 2; ++k) {
    if (call->outputs[k]) *output(call, k) = call->inputs[1 + k] ? *input(call, 0) * *input(call, 1 + k) : 0;
  }
  return DLOP_OK;
}

PLUGIN({"first_size(ws: mut f32[each N]+, gs: f32[each N]+) -> ()", first_size},
       {"first_dimension(xs: f32[each *S]+) -> (ys: f32[*S]+)", first_dimension},
       {"one_batch(xs: f32[]+) -> (ys: f32[]+)", one_batch},
       {"never_empty(xs: f32[each *S]*) -> (y: f32[])", never_empty},
       {"two_parts(x: f32[], parts: int) -> (ys: f32[]+(parts))", two_parts},
       {"reads_none(x: f32[], mode: str? = \"a\") -> (y: f32[])", reads_none},
       {"only_none(x: f32[], n: int? = None) -> (y: f32[]) where n == 7", only_none},
       {"next_channel(x: f32[N, C, L] channels_last) -> (y: f32[N, C, L] channels_last)", next_channel},
       {"trusts_like(x: f32[N, C, L]) -> (y: f32[N, C, L] like x)", trusts_like, .flags = DLOP_OP_STRIDED},
       {"by_position(x: f32[...]) -> (y: f32[...])", by_position},
       {"after_write(x: mut f32[N]) -> ()", square_in_place, "after_write_backward"},
       {"after_write_backward(grad_new_x: f32[N], new_x: f32[N]) -> (grad_x: f32[N])", twice_the_product},
       {"first_gradient(xs: f32[each N]+) -> (ys: f32[N]+)", copies, "first_gradient_backward"},
       {"first_gradient_backward(grad_ys: f32[each N]+) -> (grad_xs: f32[N]+)", first_gradient},
       {"other_gradient(x: f32[], w: f32[]) -> (y: f32[], a: saved f32[]? for x, b: saved f32[]? for x)",
        early, "other_gradient_backward"},
       {"other_gradient_backward(grad_y: f32[], a: f32[]?, b: f32[]?) -> (grad_x: f32[]?, grad_w: f32[]?)",
        early_backward})

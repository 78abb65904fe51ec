/* Every form of philox.h, from C. Row 0 of each output is made one element at a time, and row 1 in bulk. */
#include <dlop/plugin/philox.h>

#ifndef NAME
#define NAME "authoring_philox"
#endif

static DlopStatus draw(const DlopCall* call) {
  const DLTensor* words = &call->inputs[0]->dl;
  const uint64_t* given = words->data;
  const DlopRandomKey key = {given[0], given[1], given[2], words->shape[0] == 5 ? given + 3 : NULL};
  const int64_t begin = call->attrs[0].as.i, count = call->attrs[1].as.i;
  const uint32_t number = (uint32_t)call->attrs[2].as.i;
  uint32_t* bits = call->outputs[0]->dl.data;
  float *uniform = call->outputs[1]->dl.data, *normal = call->outputs[2]->dl.data;
  if (count == 0) return DLOP_OK;
  dlop_random_fill_bits(key, begin, count, number, bits + count);
  dlop_random_fill_uniform(key, begin, count, number, uniform + count);
  dlop_random_fill_normal(key, begin, count, number, normal + count);
  for (int64_t i = 0; i < count; ++i) {
    bits[i] = dlop_random_bits(key, begin + i, number);
    uniform[i] = dlop_random_uniform(key, begin + i, number);
    normal[i] = dlop_random_normal(key, begin + i, number);
  }
  return DLOP_OK;
}

static DlopStatus shape(const DlopCall* call) {
  const uint32_t *first = call->inputs[0]->dl.data, *second = call->inputs[1]->dl.data;
  float *uniform = call->outputs[0]->dl.data, *normal = call->outputs[1]->dl.data;
  for (int64_t i = 0; i < call->inputs[0]->dl.shape[0]; ++i) {
    uniform[i] = dlop_uniform_from_bits(first[i]);
    normal[i] = dlop_normal_from_bits(first[i], second[i]);
  }
  return DLOP_OK;
}

static DlopStatus define(DlopRegistrar* registrar, const char* signature,
                         DlopStatus (*compute)(const DlopCall*)) {
  const DlopKernel kernel = {.struct_size = sizeof kernel, .device_type = kDLCPU, .compute = compute};
  const DlopOpDef op = {
      .struct_size = sizeof op, .signature = signature, .kernels = &kernel, .num_kernels = 1};
  return registrar->define_op(registrar, &op);
}

DlopStatus dlop_plugin_entry(DlopRegistrar* registrar) {
  const DlopLibraryDef library = {.struct_size = sizeof library, .abi_needed = 1, .name = NAME};
  DlopStatus status = registrar->define_library(registrar, &library);
  if (status != DLOP_OK) return status;
  status = define(registrar,
                  "draw(words: u64[W], begin: int, count: int, number: int)"
                  " -> (bits: u32[2, count], uniform: f32[2, count], normal: f32[2, count]) where W >= 3",
                  draw);
  if (status != DLOP_OK) return status;
  return define(registrar, "shape(first: u32[N], second: u32[N]) -> (uniform: f32[N], normal: f32[N])",
                shape);
}

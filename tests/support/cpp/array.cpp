#include "array.h"

Borrowed::Borrowed(void* data, Sizes shape, Sizes strides, DLDataType dtype)
    : DlopTensor{sizeof(DlopTensor)}, sizes(std::move(shape)), steps(std::move(strides)) {
  dl = {data, {kDLCPU, 0}, static_cast<int32_t>(sizes.size()), dtype, sizes.data(), steps.data(), 0};
}

Array::Array(const Sizes& shape, Floats given) : Borrowed(nullptr, shape), values(std::move(given)) {
  values.resize(count_of(dl), -1);
  dl.data = values.data();
}

int64_t count_of(const DLTensor& tensor) {
  int64_t count = 1;
  for (const int64_t size : sizes_of(tensor)) count *= size;
  return count;
}

Sizes sizes_of(const DLTensor& tensor) { return {tensor.shape, tensor.shape + tensor.ndim}; }

float& element(const DlopTensor* tensor, int64_t index) {
  const DLTensor& dl = tensor->dl;
  int64_t offset = 0;
  for (int i = dl.ndim - 1; i >= 0; index /= dl.shape[i--]) offset += index % dl.shape[i] * dl.strides[i];
  return static_cast<float*>(dl.data)[offset];
}

Floats elements(const DlopTensor* tensor) {
  Floats all(count_of(tensor->dl));
  for (size_t i = 0; i < all.size(); ++i) all[i] = element(tensor, static_cast<int64_t>(i));
  return all;
}

Arguments::Arguments(std::vector<const DlopTensor*> ins, std::vector<const DlopTensor*> outs)
    : DlopArguments{sizeof(DlopArguments)}, ins_(std::move(ins)), outs_(std::move(outs)) {
  inputs = ins_.data();
  outputs = outs_.data();
  num_inputs = static_cast<int32_t>(ins_.size());
  num_outputs = static_cast<int32_t>(outs_.size());
  allocate_context = this;
  allocate = [](void* self, int32_t, DlopPart, DLTensor* tensor) -> DlopStatus {
    tensor->data = static_cast<Arguments*>(self)->buffers_.emplace_back(count_of(*tensor), -1).data();
    return DLOP_OK;
  };
}

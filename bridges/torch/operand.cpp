#include "operand.h"

#include <algorithm>

namespace dlop::torch {
namespace {

[[noreturn]] void refuse(const char* message) { fail(DLOP_INVALID_ARGUMENT, message); }

// All that a sparse tensor has too.
DLTensor describe(Handle tensor) {
  DLTensor dl{.device = {kDLCPU, 0},
              .ndim = static_cast<int32_t>(ask(shim.dim, tensor)),
              .dtype = shim.dtype_of(ask(shim.dtype, tensor)),
              .shape = ask(shim.sizes, tensor)};
  if (dl.dtype.bits == 0) refuse("has a dtype that dlop lacks");
  if (const int32_t type = ask(shim.device_type, tensor); type != shim.cpu) {
    if (type != shim.cuda || shim.cuda_stream == nullptr) refuse("must be on the CPU or on a CUDA device");
    dl.device = {kDLCUDA, ask(shim.device_index, tensor)};
  }
  return dl;
}

DLTensor view_dense(Handle tensor, bool written) {
  DLTensor dl = describe(tensor);
  dl.strides = ask(shim.strides, tensor);
  int64_t last = ask(shim.storage_offset, tensor);
  for (int i = 0; i < dl.ndim; ++i) {
    if (dl.shape[i] == 0) return dl;
    last += (dl.shape[i] - 1) * dl.strides[i];
  }
  if ((last + 1) * (dl.dtype.bits / 8) > ask(shim.storage_size, tensor)) {
    refuse("must have memory for its elements; got a tensor whose storage was freed or shrunk");
  }
  dl.data = ask(written ? shim.mutable_data : shim.const_data, tensor);
  return dl;
}

int32_t device_type_of(const DLTensor& dl) { return dl.device.device_type == kDLCPU ? shim.cpu : shim.cuda; }

Tensor dispatch(const char* op, std::span<Boxed> stack) {
  check(shim.call_dispatcher(op, "", stack.data(), kShimVersion));
  return unbox_tensor(stack[0]);
}

Tensor assemble_sparse(const DlopTensor& output, OutputParts& parts) {
  const DLTensor& dl = output.dl;
  const bool csr = output.format == DLOP_FORMAT_CSR;
  const Boxed values = box(std::move(parts[DLOP_PART_VALUES]));
  const Boxed indices = box(std::move(parts[DLOP_PART_INDICES]));
  const Boxed shape = box_list(std::vector<Boxed>(dl.shape, dl.shape + dl.ndim));
  const Boxed dtype = box_optional(shim.code_of(dl.dtype));
  const Boxed layout = box_optional(csr ? shim.sparse_csr : shim.sparse_coo);
  const auto index = static_cast<uint32_t>(dl.device.device_type == kDLCPU ? -1 : dl.device.device_id);
  const Boxed device = box_optional(static_cast<Boxed>(device_type_of(dl)) << 32 | index);
  constexpr Boxed kNone = 0;
  if (csr) {
    Boxed stack[] = {
        box(std::move(parts[DLOP_PART_INDPTR])), indices, values, shape, dtype, layout, device, kNone};
    return dispatch("aten::_sparse_csr_tensor_unsafe", stack);
  }
  // A COO tensor has one row of 64-bit indices for each sparse dimension.
  Boxed unsqueeze[] = {indices, 0};
  if (output.indices->dtype.bits != 64) {
    Boxed widen[] = {indices, box_optional(shim.code_of({kDLInt, 64, 1})), kNone, kNone, kNone, 0, kNone};
    unsqueeze[0] = box(dispatch("aten::_to_copy", widen));
  }
  Boxed stack[] = {
      box(dispatch("aten::unsqueeze", unsqueeze)), values, shape, dtype, layout, device, kNone, kNone};
  return dispatch("aten::_sparse_coo_tensor_unsafe", stack);
}

}  // namespace

DlopTensor* Operand::view(bool written) {
  if (tensor_ == nullptr) return nullptr;
  const int32_t layout = ask(shim.layout, handle());
  if (layout == shim.strided) [[likely]] {
    view_ = host::tensor(view_dense(handle(), written));
    return &view_;
  }
  if (layout != shim.sparse_csr && layout != shim.sparse_coo)
    refuse("must be dense, sparse CSR or sparse COO");
  view_ = host::tensor(describe(handle()));
  parts_ = std::make_unique<SparseParts>();
  if (layout == shim.sparse_csr) {
    view_.format = DLOP_FORMAT_CSR;
    view_.values = view_part(0, "aten::values", written);
    view_.indices = view_part(1, "aten::col_indices", false);
    view_.indptr = view_part(2, "aten::crow_indices", false);
    return &view_;
  }
  view_.format = DLOP_FORMAT_ROW_SPARSE;
  view_.values = view_part(0, "aten::_values", written);
  view_.indices = view_part(1, "aten::_indices", false);
  DLTensor& rows = parts_->views[1];
  if (rows.shape[0] != 1) refuse("is a COO tensor, so it must have one sparse dimension");
  rows.ndim = 1;
  ++rows.shape;
  ++rows.strides;
  return &view_;
}

const DLTensor* Operand::view_part(int index, const char* accessor, bool written) {
  Boxed stack[] = {box(Tensor(ask(shim.new_handle, handle())))};
  parts_->tensors[index] = dispatch(accessor, stack);
  parts_->views[index] = view_dense(parts_->tensors[index].get(), written);
  return &parts_->views[index];
}

Tensor allocate(DLTensor& request) {
  std::array<int64_t, DLOP_MAX_RANK> strides;
  uint64_t stride = 1;
  for (int i = request.ndim - 1; i >= 0; --i) {
    strides[i] = request.strides != nullptr ? request.strides[i] : static_cast<int64_t>(stride);
    stride *= std::max<int64_t>(request.shape[i], 1);
  }
  Handle made = nullptr;
  if (shim.empty_strided(request.ndim, request.shape, strides.data(), shim.code_of(request.dtype),
                         device_type_of(request), request.device.device_id, &made) != 0) {
    return nullptr;
  }
  Tensor tensor(made);
  request.data = ask(shim.mutable_data, made);
  return tensor;
}

Tensor assemble(const DlopTensor& output, OutputParts& parts) {
  if (output.format != DLOP_FORMAT_DENSE) return assemble_sparse(output, parts);
  if (parts[DLOP_PART_DENSE] != nullptr) return std::move(parts[DLOP_PART_DENSE]);
  DLTensor dl = output.dl;
  if (dl.data == nullptr) return allocate(dl);
  Handle blob = nullptr;
  check(shim.from_blob(dl.data, dl.ndim, dl.shape, dl.strides, 0, shim.code_of(dl.dtype), device_type_of(dl),
                       dl.device.device_id, &blob));
  return Tensor(ask(shim.clone, Tensor(blob).get()));
}

}  // namespace dlop::torch

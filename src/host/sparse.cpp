#include "host/sparse.h"

#include <algorithm>

#include "host/device.h"
#include "registry/signature.h"

namespace dlop::impl {
namespace {

void view_part(const DlopTensor& tensor, std::string_view name, const char* field, const DLTensor* part,
               View& view) {
  if (part == nullptr) refuse("'{}' is {}, but has no {}", name, format_name(tensor.format), field);
  try {
    check_layout(*part, field);
  } catch (const Error& error) {
    refuse("in '{}', {}", name, error.what());
  }
  view.assign(*part);
  view.device = computing_device(part->device);
  if (view.device != computing_device(tensor.dl.device)) {
    refuse("the {} of '{}' must be on {}; got {}", field, name, describe(tensor.dl.device),
           describe(part->device));
  }
  if (part->data == nullptr && element_count(view) > 0) refuse("the {} of '{}' have null data", field, name);
}

}  // namespace

void SparseParts::attach_to(DlopTensor& tensor) const {
  tensor.values = &values;
  tensor.indices = &indices;
  tensor.indptr = tensor.format == DLOP_FORMAT_CSR ? &indptr : nullptr;
}

void view_sparse(const DlopTensor& tensor, std::string_view name, SparseParts& parts) {
  const DLTensor& whole = tensor.dl;
  const bool csr = tensor.format == DLOP_FORMAT_CSR;
  if (csr ? whole.ndim != 2 : whole.ndim < 1) {
    refuse("'{}' is {}, so must have {}; got {}", name, format_name(tensor.format),
           csr ? "2 dimensions" : "at least 1 dimension", describe(whole));
  }
  view_part(tensor, name, "values", tensor.values, parts.values);
  view_part(tensor, name, "indices", tensor.indices, parts.indices);
  if (parts.indices.ndim != 1 || (parts.indices.dtype != kI32 && parts.indices.dtype != kI64)) {
    refuse("the indices of '{}' must be i32[n] or i64[n]; got {}", name, describe(parts.indices));
  }

  View wanted(nullptr, whole.device, whole.dtype, shape_of(whole).first(csr ? 1 : whole.ndim));
  wanted.shape[0] = parts.indices.shape[0];
  if (parts.values.dtype != whole.dtype || !std::ranges::equal(shape_of(parts.values), shape_of(wanted))) {
    refuse("the values of '{}' must be {}, since it is {} and its indices are {}; got {}", name,
           describe(wanted), describe(whole), describe(parts.indices), describe(parts.values));
  }
  if (!csr) return;
  view_part(tensor, name, "indptr", tensor.indptr, parts.indptr);
  if (parts.indptr.dtype != parts.indices.dtype || parts.indptr.ndim != 1 ||
      parts.indptr.shape[0] != whole.shape[0] + 1) {
    refuse("the indptr of '{}' must be {}[{}], since it is {} and its indices are {}; got {}", name,
           describe(parts.indices.dtype), whole.shape[0] + 1, describe(whole), describe(parts.indices),
           describe(parts.indptr));
  }
}

void make_dense(Launch& launch, Backend& backend, View& part, bool always) {
  if (element_count(part) > 0 && (always || !is_dense(part) || !is_aligned(part))) {
    const View copy = launch.scratch(part.dtype, shape_of(part));
    backend.copy(launch, part, copy);
    part.data = copy.data;
  }
  part.set_dense_strides();
}

void validate_indices(Launch& launch, Backend& backend, const DlopTensor& tensor, std::string_view name) {
  const bool csr = tensor.format == DLOP_FORMAT_CSR;
  const int64_t count = tensor.indices->shape[0];
  if (csr) {
    if (const auto fault = backend.find_index_fault(launch, *tensor.indptr, count, /*is_indptr=*/true)) {
      refuse("the indptr of '{}' must start at 0, never fall, and end at its {} entries; got indptr[{}] = {}",
             name, count, fault->position, fault->value);
    }
  }
  if (count == 0) return;
  const int64_t limit = tensor.dl.shape[csr ? 1 : 0];
  if (const auto fault = backend.find_index_fault(launch, *tensor.indices, limit, /*is_indptr=*/false)) {
    refuse("the indices of '{}' must be {} in [0, {}), since it is {}; got indices[{}] = {}", name,
           csr ? "columns" : "rows", limit, describe(tensor.dl), fault->position, fault->value);
  }
}

}  // namespace dlop::impl

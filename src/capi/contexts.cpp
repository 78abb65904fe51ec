#include "capi/boundary.h"
#include "host/arguments.h"
#include "host/resource.h"
#include "host/sparse.h"

using namespace dlop::impl;

DlopError* dlop_context_create(const DlopServices* services, DlopContext** context) {
  return guarded([&] {
    required(context, "context") = nullptr;
    *context = new DlopContext{std::make_shared<Context>(services)};
  });
}

void dlop_context_free(DlopContext* context) { delete context; }

DlopError* dlop_context_set(DlopContext* context, DlopSetting setting, int64_t value) {
  return guarded([&] { required(context, "context").shared->set(setting, value); });
}

DlopError* dlop_context_set_random_state(DlopContext* context, uint64_t seed, uint64_t offset) {
  return guarded([&] { required(context, "context").shared->set_random_state(seed, offset); });
}

DlopRandomKey dlop_context_next_key(DlopContext* context, uint32_t draws) {
  return context->shared->next_key(draws);
}

DlopError* dlop_validate_sparse(DlopContext* context, DlopTensor* tensor, void* stream) {
  return guarded([&] {
    constexpr std::string_view kName = "tensor";
    check_tensor(required(tensor, "tensor"), kName);
    if (tensor->format == DLOP_FORMAT_DENSE)
      refuse("'tensor' must be sparse; got dense {}", describe(tensor->dl));
    SparseParts parts;
    view_sparse(*tensor, kName, parts);
    DlopTensor viewed = *tensor;
    parts.attach_to(viewed);

    Resource resource(*required(context, "context").shared, nullptr);
    resource.set_device(parts.indices.device);
    const RunScope scope(resource, stream);
    if (resource.backend().capturing(stream)) {
      fail(DLOP_UNSUPPORTED,
           "sparse indices cannot be validated during a capture, since that waits for the device");
    }
    make_dense(resource, resource.backend(), parts.indices, false);
    if (viewed.indptr != nullptr) make_dense(resource, resource.backend(), parts.indptr, false);
    validate_indices(resource, resource.backend(), viewed, kName);
    tensor->flags |= DLOP_TENSOR_VALIDATED;
  });
}

DlopError* dlop_wait(DLDevice device, void* stream) {
  return guarded([&] {
    Backend& backend = backend_for(computing_device(device));
    const DeviceScope scope(backend, computing_device(device));
    if (backend.capturing(stream)) fail(DLOP_UNSUPPORTED, "cannot wait for a stream during its capture");
    backend.wait(stream);
  });
}

#include "constants.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <pthread.h>

#include <atomic>
#include <map>
#include <mutex>
#include <optional>

#include "internals.h"

namespace dlop::torch {
namespace {

// Never freed: a daemon thread may be in a call when static objects are destroyed.
auto& by_end = *new std::map<uintptr_t, std::shared_ptr<const Constant>>;
std::mutex mutex;
std::atomic<size_t> count = 0;

std::shared_ptr<const Constant> find(uintptr_t address) {
  if (count.load(std::memory_order_relaxed) == 0) return nullptr;
  const std::scoped_lock lock(mutex);
  const auto found = by_end.upper_bound(address);
  return found != by_end.end() && found->second->begin <= address ? found->second : nullptr;
}

// Nothing if the tensor's storage has moved, as it does when FSDP frees it.
std::optional<uint64_t> version_of(const Constant& constant) {
  Handle tensor = constant.frozen.get();
  if (tensor == nullptr) return 0;
  if (ask(shim.storage_size, tensor) == 0 ||
      reinterpret_cast<uintptr_t>(ask(shim.const_data, tensor)) != constant.begin)
    return std::nullopt;
  Boxed stack[] = {box(Tensor(ask(shim.new_handle, tensor)))};
  check(shim.call_dispatcher("aten::_version", "", stack, kShimVersion));
  return stack[0];
}

uint64_t mix(uint64_t hash, uint64_t value) {
  hash = (hash ^ value) * 0x9e3779b97f4a7c15;
  return hash ^ hash >> 32;
}

// The key is 0 if the memory overlaps some that is entered already.
uintptr_t remember(uintptr_t begin, size_t bytes, nb::handle frozen) {
  static uint64_t last_identity = 0;
  auto constant = std::make_shared<Constant>(begin, begin + bytes, ++last_identity, from_python(frozen));
  const std::scoped_lock lock(mutex);
  const auto next = by_end.upper_bound(begin);
  if (bytes == 0 || (next != by_end.end() && next->second->begin < constant->end)) return 0;
  by_end.emplace(constant->end, constant);
  count = by_end.size();
  return constant->end;
}

void forget(uintptr_t key) {
  std::shared_ptr<const Constant> last;  // its tensor is freed outside the lock
  const std::scoped_lock lock(mutex);
  if (auto node = by_end.extract(key)) last = std::move(node.mapped());
  count = by_end.size();
}

}  // namespace

std::shared_ptr<const Constant> vouch(DlopTensor& tensor) {
  const DLTensor& dl = tensor.dl;
  const auto address = reinterpret_cast<uintptr_t>(dl.data);
  std::shared_ptr<const Constant> constant = find(address);
  if (constant == nullptr) return nullptr;
  // Each view of the memory holds other values.
  uint64_t identity = mix(mix(constant->identity, address), std::bit_cast<uint32_t>(dl.dtype));
  uintptr_t last = address;
  for (int i = 0; i < dl.ndim; ++i) {
    identity = mix(mix(identity, dl.shape[i]), dl.strides[i]);
    last += (dl.shape[i] - 1) * dl.strides[i] * (dl.dtype.bits / 8);
  }
  const std::optional<uint64_t> version = last < constant->end ? version_of(*constant) : std::nullopt;
  if (!version) return nullptr;
  tensor.flags |= DLOP_TENSOR_VOUCHED | (constant->frozen == nullptr ? DLOP_TENSOR_READ_ONLY : 0);
  tensor.identity = identity;
  tensor.version = *version;
  return constant;
}

void define_constants(nb::module_& module, void (*on_forget)()) {
  pthread_atfork(nullptr, nullptr, [] { std::construct_at(&mutex); });
  module.def("remember_constant", remember, nb::arg(), nb::arg(), nb::arg().none());
  module.def("forget_constant", [on_forget](uintptr_t key) {
    forget(key);
    on_forget();
  });
  module.def("find_constant", [](uintptr_t address) -> std::optional<std::pair<uintptr_t, uint64_t>> {
    const std::shared_ptr<const Constant> constant = find(address);
    const std::optional<uint64_t> version = constant != nullptr ? version_of(*constant) : std::nullopt;
    return version ? std::optional(std::pair(constant->end, *version)) : std::nullopt;
  });
  bool (*const is_constant)(const void*) = [](const void* address) {
    return find(reinterpret_cast<uintptr_t>(address)) != nullptr;
  };
  module.attr("IS_CONSTANT") = nb::capsule(reinterpret_cast<void*>(is_constant));
}

}  // namespace dlop::torch

// The bridge's one export, which ONNX Runtime calls when the bridge is registered as a custom-op library.
#include <fmt/format.h>

#include <climits>
#include <deque>
#include <map>
#include <mutex>
#include <optional>
#include <span>

#include "onnxruntime/custom_op.h"

namespace dlop::bridge::ort {
namespace {

struct Domain {
  std::deque<CustomOp> ops;
  OrtCustomOpDomain* handle = nullptr;
};

// Sessions keep pointers to a domain and its ops, so these last as long as the process, as libraries do.
OrtCustomOpDomain* domain_of(const OrtApi& api, int release, const DlopLibrary& library) {
  static std::mutex mutex;
  static auto& domains = *new std::map<std::pair<const OrtApi*, const DlopLibrary*>, Domain>;
  const std::scoped_lock lock(mutex);
  Domain& domain = domains[{&api, &library}];
  if (domain.handle != nullptr) return domain.handle;

  OrtCustomOpDomain* handle = nullptr;
  check(api, api.CreateCustomOpDomain(library.name, &handle));
  Owned<OrtCustomOpDomain> owned(handle, api.ReleaseCustomOpDomain);
  const bool checks_output_index = release >= 28;
  for (const DlopOp* op : std::span(library.ops, library.num_ops)) {
    const CustomOp& on_cpu = domain.ops.emplace_back(api, *op, kDLCPU, checks_output_index);
    check(api, api.CustomOpDomain_Add(handle, &on_cpu));
    // Without a CUDA kernel, ONNX Runtime moves the node and its tensors to the CPU.
    const auto serves_cuda = [](int32_t type) { return type == kDLCUDA || type == DLOP_ANY_DEVICE; };
    if (std::ranges::any_of(std::span(on_cpu.op.device_types, on_cpu.op.num_device_types), serves_cuda)) {
      const CustomOp& on_cuda = domain.ops.emplace_back(api, *op, kDLCUDA, checks_output_index);
      check(api, api.CustomOpDomain_Add(handle, &on_cuda));
    }
  }
  return domain.handle = owned.release();
}

std::optional<std::string> entry(const OrtApi& api, const OrtSessionOptions& options,
                                 const std::string& key) {
  size_t size = 0;
  if (!succeeded(api, api.GetSessionConfigEntry(&options, key.c_str(), nullptr, &size))) return {};
  std::string value(size - 1, '\0');
  check(api, api.GetSessionConfigEntry(&options, key.c_str(), value.data(), &size));
  return value;
}

// The options record what they hold, so that a later call adds only the plugins named since.
void add_plugins(const OrtApi& api, int release, OrtSessionOptions& options) {
  int count = 0;
  for (; const auto path = entry(api, options, fmt::format("dlop.plugin.{}", count)); ++count) {
    const std::string done = fmt::format("dlop.plugin.{}.added", count);
    if (entry(api, options, done) == path) continue;
    const DlopLibrary& library = host::load(*path);
    const std::string owner = fmt::format("dlop.domain.{}", library.name);
    if (const auto holder = entry(api, options, owner); !holder) {
      check(api, api.AddCustomOpDomain(&options, domain_of(api, release, library)));
      check(api, api.AddSessionConfigEntry(&options, owner.c_str(), library.path));
    } else if (*holder != library.path) {
      throw std::invalid_argument(
          fmt::format("dlop: these options already have the domain '{}', from '{}'", library.name, *holder));
    }
    check(api, api.AddSessionConfigEntry(&options, done.c_str(), path->c_str()));
  }
  if (count == 0) {
    throw std::invalid_argument(
        "dlop: first give a plugin's path as the session's config entry 'dlop.plugin.0'");
  }
}

// The N of version 1.N. Asking for an API that is too new would tell too, but prints a complaint.
int release_of(const OrtApiBase& base) {
  const std::string version = base.GetVersionString();
  return version.starts_with("1.") ? std::stoi(version.substr(2)) : INT_MAX;
}

}  // namespace

extern "C" DLOP_API OrtStatus* RegisterCustomOps(OrtSessionOptions* options, const OrtApiBase* base) {
  if (const OrtApi* api = base->GetApi(kApiVersion))
    return guarded(*api, [&] { add_plugins(*api, release_of(*base), *options); });
  return base->GetApi(1)->CreateStatus(ORT_FAIL, "dlop needs ONNX Runtime 1.24 or later");
}

}  // namespace dlop::bridge::ort

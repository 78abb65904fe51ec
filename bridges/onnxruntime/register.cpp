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
OrtCustomOpDomain* domain_of(const OrtApi& api, int release, const DlopLibrary& library, const char* name) {
  static std::mutex mutex;
  static auto& domains = *new std::map<std::tuple<const OrtApi*, const DlopLibrary*, std::string>, Domain>;
  const std::scoped_lock lock(mutex);
  Domain& domain = domains[{&api, &library, name}];
  if (domain.handle != nullptr) return domain.handle;

  OrtCustomOpDomain* handle = nullptr;
  check(api, api.CreateCustomOpDomain(name, &handle));
  Owned<OrtCustomOpDomain> owned(handle, api.ReleaseCustomOpDomain);
  const bool checks_output_index = release >= 28;
  const auto add = [&](const Schema& schema, DLDeviceType platform) {
    check(api, api.CustomOpDomain_Add(handle,
                                      &domain.ops.emplace_back(api, schema, platform, checks_output_index)));
  };
  for (const DlopOp* op : std::span(library.ops, library.num_ops)) {
    for (const bool changing : {false, true}) {
      const Schema schema(*op, changing);
      if (changing && schema.numbers.empty()) continue;
      add(schema, kDLCPU);
      // Without a CUDA kernel, ONNX Runtime moves the node and its tensors to the CPU.
      const auto serves_cuda = [](int32_t type) { return type == kDLCUDA || type == DLOP_ANY_DEVICE; };
      if (std::ranges::any_of(std::span(schema.op.device_types, schema.op.num_device_types), serves_cuda)) {
        add(schema, kDLCUDA);
      }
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

// A second domain for the library, or null. A saved elementwise function gives the name that it has in
// Python, which ends in a hash of its source, since exported models use that.
const char* alias_of(const DlopLibrary& library) {
  for (const DlopOp* op : std::span(library.ops, library.num_ops)) {
    for (const DlopExtension& each : std::span(op->extensions, op->num_extensions)) {
      if (each.name == std::string_view("dlop.onnx_domain") && each.version == 1) {
        return static_cast<const char*>(each.data);
      }
    }
  }
  return nullptr;
}

void add_library(const OrtApi& api, int release, OrtSessionOptions& options, const DlopLibrary& library) {
  const auto record = [&](const char* what, const char* name, const char* value) {
    check(api, api.AddSessionConfigEntry(&options, fmt::format("dlop.{}.{}", what, name).c_str(), value));
  };
  const auto serve = [&](const char* name) {
    if (entry(api, options, fmt::format("dlop.served.{}", name))) return;  // by the same source
    check(api, api.AddCustomOpDomain(&options, domain_of(api, release, library, name)));
    record("served", name, "1");
  };
  if (const auto holder = entry(api, options, fmt::format("dlop.domain.{}", library.name))) {
    if (*holder == library.path) return;
    throw std::invalid_argument(
        fmt::format("dlop: these options already have the domain '{}', from '{}'", library.name, *holder));
  }
  serve(library.name);
  record("domain", library.name, library.path);
  if (const char* alias = alias_of(library)) {
    serve(alias);
    record("alias", library.name, alias);
  }
}

// The options record what they hold, so that a later call adds only the plugins named since.
void add_plugins(const OrtApi& api, int release, OrtSessionOptions& options) {
  int count = 0;
  for (; const auto path = entry(api, options, fmt::format("dlop.plugin.{}", count)); ++count) {
    const std::string done = fmt::format("dlop.plugin.{}.added", count);
    if (entry(api, options, done) == path) continue;
    add_library(api, release, options, host::load(*path));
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

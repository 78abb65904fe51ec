#include "script.h"

#include <unistd.h>

#include <atomic>
#include <deque>
#include <mutex>

namespace fs = std::filesystem;

namespace {

thread_local const Entry* current_entry = nullptr;
std::atomic<int> serial = 0;

struct ScratchFolder {
  fs::path path = fs::temp_directory_path() / ("dlop-tests-" + std::to_string(getpid()));
  ScratchFolder() { fs::create_directories(path); }
  ~ScratchFolder() { fs::remove_all(path); }
};

// A kernel's context must last as long as the process.
Kernel* keep(const Kernel& kernel) {
  static std::mutex mutex;
  static std::deque<Kernel> kernels;
  const std::scoped_lock lock(mutex);
  return &kernels.emplace_back(kernel);
}

}  // namespace

extern "C" __attribute__((visibility("default"))) DlopStatus scripted_entry(DlopRegistrar* registrar) {
  return (*current_entry)(registrar);
}

fs::path scratch_path(const std::string& name) {
  static const ScratchFolder folder;
  return fs::canonical(folder.path) / name;
}

fs::path new_plugin_file() {
  fs::path path = scratch_path("plugin" + std::to_string(serial++) + ".so");
  fs::copy_file(SCRIPTED_PLUGIN, path);
  return path;
}

void use_entry(const Entry& entry) { current_entry = &entry; }

const DlopLibrary& load_entry(const Entry& entry, const fs::path& file, uint32_t flags) {
  use_entry(entry);
  return host::load(file, flags);
}

Entry entry_of(const std::vector<ScriptedOp>& ops, std::string name) {
  if (name.empty()) name = "scripted" + std::to_string(serial++);
  return [ops, name](DlopRegistrar* registrar) {
    const DlopLibraryDef library{.struct_size = sizeof library, .abi_needed = 1, .name = name.c_str()};
    DlopStatus status = registrar->define_library(registrar, &library);
    for (const ScriptedOp& op : ops) {
      DlopKernel kernel = op.kernel_extra;
      kernel.struct_size = sizeof kernel;
      kernel.compute = [](const DlopCall* call) { return (*static_cast<Kernel*>(call->context))(*call); };
      kernel.context = keep(op.kernel);
      DlopOpDef definition = op.extra;
      definition.struct_size = sizeof definition;
      definition.signature = op.signature.c_str();
      definition.kernels = &kernel;
      definition.num_kernels = op.kernel ? 1 : 0;
      if (status == DLOP_OK) status = registrar->define_op(registrar, &definition);
    }
    return status;
  };
}

const DlopOp& load_ops(const std::vector<ScriptedOp>& ops) { return *load_entry(entry_of(ops)).ops[0]; }

const DlopOp& load_op(const std::string& signature, const Kernel& kernel) {
  return load_ops({{signature, kernel}});
}

std::string error_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const host::Error& error) {
    return error.what();
  }
  return "no error";
}

std::string load_error_of(const Entry& entry) {
  const std::string message = error_of([&] { load_entry(entry); });
  return message.starts_with("cannot load") ? message.substr(message.find("': ") + 3) : message;
}

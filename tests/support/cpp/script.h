// Plugins that a test writes as lambdas. Each is a fresh copy of scripted.so, loaded as any plugin is.
#pragma once

#include <dlop/host.hpp>
#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "allocation_counter.h"

namespace host = dlop::host;

using Entry = std::function<DlopStatus(DlopRegistrar*)>;
using Kernel = std::function<DlopStatus(const DlopCall&)>;

struct ScriptedOp {
  std::string signature;
  Kernel kernel = [](const DlopCall&) { return DLOP_OK; };
  DlopOpDef extra = {};  // flags, backward, infer and draws
  DlopKernel kernel_extra = {.device_type = kDLCPU};
};

// A path in a folder that goes when the program ends.
std::filesystem::path scratch_path(const std::string& name);
// A new copy of scripted.so.
std::filesystem::path new_plugin_file();

// Sets what the plugins that this thread loads will define.
void use_entry(const Entry& entry);
const DlopLibrary& load_entry(const Entry& entry, const std::filesystem::path& file = new_plugin_file(),
                              uint32_t flags = 0);
// With no name, the library gets one of its own.
Entry entry_of(const std::vector<ScriptedOp>& ops, std::string name = "");
// The first of the ops.
const DlopOp& load_ops(const std::vector<ScriptedOp>& ops);
const DlopOp& load_op(const std::string& signature, const Kernel& kernel = ScriptedOp{}.kernel);

// The message of the host::Error that `action` throws, or "no error".
std::string error_of(const std::function<void()>& action);
// The same for a load, without its opening "cannot load 'path': ".
std::string load_error_of(const Entry& entry);

#include "backend/nvrtc/compiler.h"

#include <dlfcn.h>
#include <fmt/ranges.h>
#include <nvrtc.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <memory>
#include <vector>

#include "backend/cuda/imports.h"
#include "backend/nvrtc/disk_cache.h"
#include "base/error.h"
#include "base/shared_library.h"

namespace dlop::impl::nvrtc {
namespace {

DLOP_IMPORT(nvrtcCompileProgram);
DLOP_IMPORT(nvrtcCreateProgram);
DLOP_IMPORT(nvrtcDestroyProgram);
DLOP_IMPORT(nvrtcGetCUBIN);
DLOP_IMPORT(nvrtcGetCUBINSize);
DLOP_IMPORT(nvrtcGetErrorString);
DLOP_IMPORT(nvrtcGetNumSupportedArchs);
DLOP_IMPORT(nvrtcGetPTX);
DLOP_IMPORT(nvrtcGetPTXSize);
DLOP_IMPORT(nvrtcGetProgramLog);
DLOP_IMPORT(nvrtcGetProgramLogSize);
DLOP_IMPORT(nvrtcGetSupportedArchs);
DLOP_IMPORT(nvrtcVersion);

void check(nvrtcResult result) {
  if (result != NVRTC_SUCCESS) fail(DLOP_FAILED, "NVRTC failed: {}", nvrtcGetErrorString(result));
}

// NVRTC asks the loader for this library by name, and not every build of it has a run path.
void open_builtins(int major, int minor) {
  Dl_info info{};
  dladdr(cuda::imported_address("nvrtcVersion"), &info);
  const std::string name = fmt::format("libnvrtc-builtins.so.{}.{}", major, minor);
  const SharedLibrary builtins(std::filesystem::path(info.dli_fname).replace_filename(name));
}

int nearest_known(int capability) {
  int count = 0;
  check(nvrtcGetNumSupportedArchs(&count));
  std::vector<int> known(count);
  check(nvrtcGetSupportedArchs(known.data()));
  std::erase_if(known, [&](int each) { return each > capability; });
  if (known.empty()) fail(DLOP_UNSUPPORTED, "NVRTC cannot compile for a GPU as old as sm_{}", capability);
  return std::ranges::max(known);
}

std::string fetch(nvrtcProgram program, decltype(nvrtcGetPTXSize) get_size, decltype(nvrtcGetPTX) get) {
  size_t size = 0;
  check(get_size(program, &size));
  std::string text(size, '\0');
  check(get(program, text.data()));
  return text;
}

}  // namespace

std::string compile(const std::string& source, int capability) {
  const int target = nearest_known(capability);
  const bool exact = target == capability;
  const std::string architecture = fmt::format("--gpu-architecture={}_{}", exact ? "sm" : "compute", target);
  // Each step rounds on its own, as on the CPU.
  const std::array options{architecture.c_str(), "--std=c++17", "--fmad=false",
                           "--device-as-default-execution-space"};
  int major = 0;
  int minor = 0;
  check(nvrtcVersion(&major, &minor));
  const std::string key = fmt::format("NVRTC {}.{} {}\n{}", major, minor, fmt::join(options, " "), source);
  if (std::optional<std::string> cached = read_cached(key)) return *std::move(cached);

  open_builtins(major, minor);
  nvrtcProgram program = nullptr;
  check(nvrtcCreateProgram(&program, source.c_str(), "elementwise.cu", 0, nullptr, nullptr));
  const std::unique_ptr<nvrtcProgram, decltype(nvrtcDestroyProgram)> owner(&program, nvrtcDestroyProgram);
  if (nvrtcCompileProgram(program, options.size(), options.data()) != NVRTC_SUCCESS) {
    fail(DLOP_FAILED, "NVRTC could not compile its kernel:\n{}",
         fetch(program, nvrtcGetProgramLogSize, nvrtcGetProgramLog).c_str());
  }
  std::string code =
      exact ? fetch(program, nvrtcGetCUBINSize, nvrtcGetCUBIN) : fetch(program, nvrtcGetPTXSize, nvrtcGetPTX);
  write_cached(key, code);
  return code;
}

}  // namespace dlop::impl::nvrtc

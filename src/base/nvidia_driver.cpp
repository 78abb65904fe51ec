#include "base/nvidia_driver.h"

#include <dlfcn.h>
#include <fmt/format.h>

#include <filesystem>

#include "base/error.h"
#include "base/shared_library.h"

namespace dlop::impl::nvidia {
namespace {

constexpr int kCuda = 13;
constexpr int kOldestDriver = 580;

// Each of the driver's functions returns a CUresult, which is 0 for success.
template <typename Argument>
auto* driver_function(const char* name) {
  int (*function)(Argument) = nullptr;
  try {
    function = SharedLibrary("libcuda.so.1").find<int(Argument)>(name);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
  }
  if (function == nullptr) fail(DLOP_UNSUPPORTED, "this machine has no NVIDIA driver");
  return function;
}

// The driver's library is a link to a file such as libcuda.so.570.86.15. Under WSL it has no such name.
std::string describe_driver(void* address) {
  Dl_info info{};
  dladdr(address, &info);
  const std::string file = std::filesystem::canonical(info.dli_fname).filename();
  constexpr std::string_view kStem = "libcuda.so.";
  const bool named = file.starts_with(kStem) && file.find('.', kStem.size()) == kStem.size() + 3;
  return named ? fmt::format("{}, which is", file.substr(kStem.size())) : "one that is";
}

}  // namespace

void require_driver() {
  auto* get_version = driver_function<int*>("cuDriverGetVersion");
  int version = 0;
  // The Toolkit has a library of that name for linking, whose functions all fail.
  if (get_version(&version) != 0) fail(DLOP_UNSUPPORTED, "this machine has no NVIDIA driver");
  if (version / 1000 >= kCuda) return;
  fail(DLOP_UNSUPPORTED, "the NVIDIA driver must be {} or later, for CUDA {}; found {} for CUDA {}.{}",
       kOldestDriver, kCuda, describe_driver(reinterpret_cast<void*>(get_version)), version / 1000,
       version % 1000 / 10);
}

bool thread_has_context() {
  static auto* const get_current = driver_function<void**>("cuCtxGetCurrent");
  void* context = nullptr;
  return get_current(&context) == 0 && context != nullptr;
}

void unbind_context() {
  static auto* const set_current = driver_function<void*>("cuCtxSetCurrent");
  set_current(nullptr);
}

}  // namespace dlop::impl::nvidia

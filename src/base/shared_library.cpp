#include "base/shared_library.h"

#include <dlfcn.h>

#include <cfenv>
#include <filesystem>

#include "base/error.h"

namespace dlop::impl {
namespace {

std::filesystem::path find_own_folder() noexcept {
  Dl_info info{};
  dladdr(reinterpret_cast<void*>(&find_own_folder), &info);
  std::error_code ignored;
  return std::filesystem::canonical(info.dli_fname, ignored).parent_path();
}

// Found at load, since the loader may know libdlop by a path relative to that moment's working folder.
const std::filesystem::path kOwnFolder = find_own_folder();

}  // namespace

// A library that was linked with -ffast-math turns on flush-to-zero as it loads, which is undone here.
SharedLibrary::SharedLibrary(const std::string& path) {
  std::fenv_t before;
  std::fegetenv(&before);
  handle_ = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
  std::fesetenv(&before);
  if (handle_ == nullptr) fail(DLOP_LOAD_FAILED, "{}", dlerror());
}

SharedLibrary SharedLibrary::open_module(const std::string& name) {
  return SharedLibrary(kOwnFolder / "dlop" / (name + ".so"));
}

void* SharedLibrary::find_address(const char* name) const { return dlsym(handle_, name); }

}  // namespace dlop::impl

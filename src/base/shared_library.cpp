#include "base/shared_library.h"

#include <dlfcn.h>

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

SharedLibrary::SharedLibrary(const std::string& path)
    : handle_(dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE)) {
  if (handle_ == nullptr) fail(DLOP_LOAD_FAILED, "{}", dlerror());
}

SharedLibrary SharedLibrary::open_module(const std::string& name) {
  return SharedLibrary(kOwnFolder / "dlop" / (name + ".so"));
}

void* SharedLibrary::find_address(const char* name) const { return dlsym(handle_, name); }

}  // namespace dlop::impl

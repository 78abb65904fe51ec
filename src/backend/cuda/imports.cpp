#include "backend/cuda/imports.h"

#include "base/error.h"
#include "base/shared_library.h"

namespace dlop::impl::cuda {
namespace {

const SharedLibrary& library() {
  try {
    static const SharedLibrary kLibrary(DLOP_IMPORTED_FILE);
    return kLibrary;
  } catch (const Error& error) {
    fail(DLOP_UNSUPPORTED, "cannot load NVIDIA's library, which comes with PyTorch and as the package {}: {}",
         DLOP_IMPORTED_PACKAGE, error.what());
  }
}

}  // namespace

void open_imports() { library(); }

void* imported_address(const char* name) {
  void* address = library().find<void>(name);
  if (address == nullptr) fail(DLOP_UNSUPPORTED, "{} has no function {}", DLOP_IMPORTED_FILE, name);
  return address;
}

}  // namespace dlop::impl::cuda

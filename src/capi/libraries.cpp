#include "base/dtype.h"
#include "capi/boundary.h"
#include "registry/registry.h"

using namespace dlop::impl;

const char* dlop_version() { return DLOP_VERSION; }

const char* dlop_dtype_name(DLDataType dtype) { return dtype_name(dtype); }

DLDataType dlop_dtype_from_name(const char* name) {
  return dtype_from_name(name == nullptr ? "" : name).value_or(DLDataType{});
}

DlopError* dlop_load(const char* path, uint32_t flags, const DlopLibrary** library) {
  return guarded([&] {
    required(library, "library") = nullptr;
    if ((flags & ~uint32_t{DLOP_LOAD_REPLACE}) != 0)
      fail(DLOP_UNSUPPORTED, "unknown load flags {:#x}", flags);
    *library = &Registry::instance().load(&required(path, "path"), (flags & DLOP_LOAD_REPLACE) != 0);
  });
}

DlopError* dlop_find_op(const DlopLibrary* library, const char* name, const DlopOp** op) {
  return guarded([&] {
    required(op, "op") = nullptr;
    *op = &Registry::instance().find(static_cast<const Library*>(library), &required(name, "name"));
  });
}

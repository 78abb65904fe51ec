#pragma once

#include <string>

namespace dlop::impl {

// A shared library that has been opened with RTLD_LOCAL. It stays mapped until the process ends, since
// its code may have made objects, threads or exit handlers.
class SharedLibrary {
 public:
  // Fails with the loader's message.
  explicit SharedLibrary(const std::string& path);

  // Opens one of dlop's own modules, which lie in the folder `dlop` beside libdlop as `name`.so.
  static SharedLibrary open_module(const std::string& name);

  // Null if there is none.
  template <typename Function>
  Function* find(const char* name) const {
    return reinterpret_cast<Function*>(find_address(name));
  }

 private:
  void* find_address(const char* name) const;

  void* handle_;
};

}  // namespace dlop::impl

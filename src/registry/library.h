#pragma once

#include <dlop/host.h>

#include <memory>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "registry/op.h"

namespace dlop::impl {

using PluginEntry = DlopStatus(DlopRegistrar*);

// What one plugin defines. It does not change once it is made.
class Library : public DlopLibrary {
 public:
  // Runs the plugin's entry, and validates all that it defines.
  Library(std::string file, PluginEntry* entry);
  Library(const Library&) = delete;
  Library& operator=(const Library&) = delete;

  // Refuses a name that it lacks.
  const Op& find(std::string_view op) const;

 private:
  struct Registrar;

  void define(const DlopLibraryDef& definition);
  void define(const DlopOpDef& definition);

  std::string path_;
  std::string name_;
  std::vector<std::unique_ptr<Op>> forms_;
  std::vector<const DlopOp*> ops_;
  std::unordered_map<std::string_view, Op*> by_name_;
};

}  // namespace dlop::impl

#pragma once

#include <dlop/host.h>

#include <memory>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "registry/derived_ops.h"

namespace dlop::impl {

using PluginEntry = DlopStatus(DlopRegistrar*);

// What one plugin defines. It does not change once it is made.
class Library : public DlopLibrary {
 public:
  // Runs the plugin's entry, and validates all that it defines.
  Library(std::string file, PluginEntry* entry);
  // A twin, of `twin_ops`. It has no file, and is not registered.
  Library(std::string own_name, std::span<const DerivedOp> twin);
  Library(const Library&) = delete;
  Library& operator=(const Library&) = delete;

  // Refuses a name that it lacks.
  const Op& find(std::string_view op) const;

 private:
  struct Registrar;

  void define(const DlopLibraryDef& definition);
  void define(const DlopOpDef& definition);
  Op& add(const DlopOpDef& definition, std::shared_ptr<const Generated> derived = {});
  void wire_all();

  std::string path_;
  std::string name_;
  std::vector<std::unique_ptr<Op>> forms_;
  std::vector<const DlopOp*> ops_;
  std::unordered_map<std::string_view, Op*> by_name_;
};

}  // namespace dlop::impl

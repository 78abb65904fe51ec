// A build tool: copy_libdnnl FROM TO writes a copy of conda-forge's oneDNN that loads under an old libstdc++.
//
// Neither patchelf nor auditwheel can remove a symbol version from what a library requires, so LIEF does.
#include <LIEF/ELF.hpp>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <map>
#include <set>

namespace {

namespace elf = LIEF::ELF;

// All that oneDNN takes from a libstdc++ later than GCC 7's, and the functions of substitutes.cpp that serve.
const std::map<std::string, std::string> kSubstitutes = {
    {"__cxa_call_terminate", "dlop_call_terminate"},
    {"_ZSt28__throw_bad_array_new_lengthv", "dlop_throw_bad_array_length"},
    {"_ZNSt15__exception_ptr13exception_ptr9_M_addrefEv", "dlop_retain_exception"},
    {"_ZNSt15__exception_ptr13exception_ptr10_M_releaseEv", "dlop_release_exception"},
};

void import_substitutes(elf::Binary& library) {
  std::set<std::string> unused;
  for (elf::Symbol& symbol : library.dynamic_symbols()) {
    const auto substitute = kSubstitutes.find(symbol.name());
    if (substitute == kSubstitutes.end()) continue;
    unused.insert(symbol.symbol_version()->symbol_version_auxiliary()->name());
    symbol.symbol_version()->as_global();
    symbol.name(substitute->second);
  }
  // If a later oneDNN takes more of these versions, they stay, and auditwheel refuses the wheel.
  for (const elf::SymbolVersion& version : library.symbols_version()) {
    if (version.has_auxiliary_version()) unused.erase(version.symbol_version_auxiliary()->name());
  }
  for (const std::string& version : unused) {
    library.find_version_requirement("libstdc++.so.6")->remove_aux_requirement(version);
  }
}

// PyTorch exports some of the same symbols, from another version of oneDNN.
void prefer_own_symbols(elf::Binary& library) {
  for (elf::DynamicEntry& entry : library.dynamic_entries()) {
    // DT_FLAGS_1 repeats DT_BIND_NOW, so that entry is spare.
    if (entry.tag() == elf::DynamicEntry::TAG::BIND_NOW) entry.tag(elf::DynamicEntry::TAG::SYMBOLIC);
    if (auto* flags = entry.cast<elf::DynamicEntryFlags>(); entry.tag() == elf::DynamicEntry::TAG::FLAGS) {
      flags->add(elf::DynamicEntryFlags::FLAG::SYMBOLIC);
    }
  }
}

}  // namespace

int main(int count, char** arguments) {
  const auto library = count == 3 ? elf::Parser::parse(arguments[1]) : nullptr;
  if (library == nullptr) {
    std::fputs("usage: copy_libdnnl FROM TO, where FROM is a shared library\n", stderr);
    return 2;
  }
  import_substitutes(*library);
  prefer_own_symbols(*library);
  // By way of a new file, since a process may have the old one mapped.
  const std::string partial = std::string(arguments[2]) + ".partial";
  std::ofstream file;
  file.exceptions(std::ios::failbit | std::ios::badbit);
  file.open(partial, std::ios::binary);
  library->write(file);
  file.close();
  std::filesystem::rename(partial, arguments[2]);
}

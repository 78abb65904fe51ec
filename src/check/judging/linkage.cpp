#include "check/judging/linkage.h"

#include <elf.h>

#include <algorithm>
#include <cstring>
#include <fstream>
#include <map>

#include "base/error.h"
#include "check/base/text.h"
#include "registry/plugin_file.h"

namespace dlop::impl::check {
namespace {

// The newest symbol version of each runtime that a wheel may need.
struct Policy {
  std::string name;
  std::vector<std::string> newest;
};

// auditwheel's, as the build has read them.
const std::vector<Policy> kPolicies = {
#include "manylinux_policies.inc"
};

Policy find_policy(const std::string& name) {
  if (kPolicies.empty()) {
    // A policy is named after its glibc.
    if (name.size() > 2 && name.starts_with("2_") && name.find_first_not_of("0123456789", 2) == name.npos)
      return {name, {"GLIBC_2." + name.substr(2)}};
    refuse("--manylinux must be a version of glibc, such as 2_28; got '{}'", name);
  }
  const auto policy = std::ranges::find(kPolicies, name, &Policy::name);
  if (policy != kPolicies.end()) return *policy;
  std::vector<std::string> names(kPolicies.size());
  std::ranges::transform(kPolicies, names.begin(), &Policy::name);
  refuse("--manylinux must be one of {}; got '{}'", join(names), name);
}

bool allows(const Policy& policy, std::string version) {
  if (version == "GLIBC_ABI_DT_RELR") version = "GLIBC_2.36";
  if (version == "CXXABI_TM_1" || version == "CXXABI_FLOAT128") return true;
  return std::ranges::none_of(policy.newest, [&](const std::string& newest) {
    const std::string runtime = newest.substr(0, newest.find('_') + 1);
    return version.starts_with(runtime) && strverscmp(version.c_str(), newest.c_str()) > 0;
  });
}

bool is_runtime(std::string_view library) {
  constexpr std::string_view kRuntimes[] = {"libc.so",       "libm.so",     "libmvec.so", "libdl.so",
                                            "libpthread.so", "librt.so",    "ld-linux",   "libgcc_s.so",
                                            "libstdc++.so",  "libatomic.so"};
  return std::ranges::any_of(kRuntimes, [&](std::string_view start) { return library.starts_with(start); });
}

// "a, b, c and 2 more"
std::string some_of(std::vector<std::string> names) {
  constexpr size_t kShown = 5;
  const size_t more = names.size() - std::min(names.size(), kShown);
  std::ranges::sort(names);
  names.resize(names.size() - more);
  return join(names) + (more > 0 ? text(" and {} more", more) : "");
}

class ElfFile {
 public:
  explicit ElfFile(const std::string& path) : file_(path, std::ios::binary) {
    const auto header = read<Elf64_Ehdr>(0);
    for (int i = 0; i < header.e_shnum; ++i)
      sections_.push_back(read<Elf64_Shdr>(header.e_shoff + i * sizeof(Elf64_Shdr)));
  }

  // An empty section if there is none.
  Elf64_Shdr section(Elf64_Word type) const {
    const auto found = std::ranges::find(sections_, type, &Elf64_Shdr::sh_type);
    return found != sections_.end() ? *found : Elf64_Shdr{};
  }

  template <typename Record>
  Record read(uint64_t offset) {
    Record record{};
    file_.seekg(static_cast<std::streamoff>(offset));
    if (!file_.read(reinterpret_cast<char*>(&record), sizeof record))
      refuse("its tables point outside the file");
    return record;
  }

  // From the string table of `owner`.
  std::string string(const Elf64_Shdr& owner, uint64_t offset) {
    if (owner.sh_link >= sections_.size()) refuse("its tables point outside the file");
    std::string value;
    file_.seekg(static_cast<std::streamoff>(sections_[owner.sh_link].sh_offset + offset));
    std::getline(file_, value, '\0');
    return value;
  }

 private:
  std::ifstream file_;
  std::vector<Elf64_Shdr> sections_;
};

// The versions that the file needs and the policy lacks, by their numbers in the table of symbols' versions.
std::map<int, std::string> newer_versions(ElfFile& file, const Policy& policy) {
  std::map<int, std::string> newer;
  const Elf64_Shdr section = file.section(SHT_GNU_verneed);
  for (uint64_t at = section.sh_offset, step = section.sh_size; step != 0; at += step) {
    const auto library = file.read<Elf64_Verneed>(at);
    for (uint64_t entry = at + library.vn_aux, next = library.vn_cnt; next != 0; entry += next) {
      const auto need = file.read<Elf64_Vernaux>(entry);
      if (const std::string name = file.string(section, need.vna_name); !allows(policy, name))
        newer[need.vna_other] = name;
      next = need.vna_next;
    }
    step = library.vn_next;
  }
  return newer;
}

bool is_export(const Elf64_Sym& symbol, std::string_view name) {
  // Linkers add these, and an absolute symbol for each version that they define.
  constexpr std::string_view kHarmless[] = {"dlop_plugin_entry", "_init", "_fini", "_edata", "_end",
                                            "__bss_start"};
  return symbol.st_shndx != SHN_UNDEF && symbol.st_shndx != SHN_ABS &&
         ELF64_ST_BIND(symbol.st_info) != STB_LOCAL &&
         std::ranges::find(kHarmless, name) == std::end(kHarmless);
}

Linkage examine(ElfFile& file, const Policy& policy) {
  const Elf64_Shdr symbols = file.section(SHT_DYNSYM);
  if (symbols.sh_size == 0) refuse("it has no section headers, so its symbols cannot be read");
  const Elf64_Shdr versions = file.section(SHT_GNU_versym);
  const std::map<int, std::string> newer = newer_versions(file, policy);
  std::vector<std::string> exports;
  std::map<int, std::vector<std::string>> users;
  for (uint64_t i = 1; i < symbols.sh_size / sizeof(Elf64_Sym); ++i) {
    const auto symbol = file.read<Elf64_Sym>(symbols.sh_offset + i * sizeof(Elf64_Sym));
    const std::string name = file.string(symbols, symbol.st_name);
    if (is_export(symbol, name)) exports.push_back(name);
    if (versions.sh_size > 0)
      users[file.read<Elf64_Half>(versions.sh_offset + 2 * i) & 0x7fff].push_back(name);
  }

  Linkage linkage;
  if (!exports.empty()) {
    linkage.findings.push_back(
        {Kind::ExtraExport,
         text("besides its entry it exports {}\n`dlop build` and dlop_add_plugin hide them",
              some_of(exports))});
  }
  std::string needs;
  for (const auto& [number, version] : newer) {
    needs += text("\n{}{}", version, users[number].empty() ? "" : ", for " + some_of(users[number]));
  }
  if (!needs.empty()) {
    linkage.findings.push_back(
        {Kind::NewerLibrary, text("it needs more than a manylinux_{} wheel may:{}", policy.name, needs)});
  }
  const Elf64_Shdr dynamic = file.section(SHT_DYNAMIC);
  for (uint64_t at = 0; at < dynamic.sh_size; at += sizeof(Elf64_Dyn)) {
    const auto entry = file.read<Elf64_Dyn>(dynamic.sh_offset + at);
    if (entry.d_tag != DT_NEEDED) continue;
    const std::string library = file.string(dynamic, entry.d_un.d_val);
    if (kPolicies.empty() && library.starts_with("libstdc++")) {
      linkage.notes.push_back(
          "its needs of libstdc++ were not judged, since dlop was built without auditwheel");
    } else if (!is_runtime(library)) {
      linkage.notes.push_back(text("it needs {}, which is not a part of the C and C++ runtimes", library));
    }
  }
  return linkage;
}

}  // namespace

Linkage check_linkage(const std::string& path, const std::string& manylinux) {
  const Policy policy = find_policy(manylinux);
  try {
    ElfFile file(examine_plugin_file(path.c_str()).path);
    return examine(file, policy);
  } catch (const Error&) {
    rethrow_about(text("cannot check '{}'", path));
  }
}

}  // namespace dlop::impl::check

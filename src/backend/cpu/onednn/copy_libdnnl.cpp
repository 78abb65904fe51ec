// A build tool: copy_libdnnl FROM TO writes a copy of oneDNN that suits dlop's module.
//
// A oneDNN that GCC 14 built needs CXXABI_1.3.15 for one function, __cxa_call_terminate, so it does not
// load under an older libstdc++. The copy takes that function from any library, and the module has it.
// The copy also prefers its own symbols to those of another oneDNN in the process, such as PyTorch's.
#include <elf.h>

#include <cstdio>
#include <filesystem>
#include <fstream>
#include <span>
#include <stdexcept>
#include <string_view>
#include <vector>

namespace {

class ElfFile {
 public:
  explicit ElfFile(const char* path) : bytes_(std::filesystem::file_size(path)) {
    std::ifstream(path, std::ios::binary).read(bytes_.data(), std::ssize(bytes_));
    const auto& header = at<Elf64_Ehdr>(0);
    if (std::string_view(bytes_.data(), SELFMAG) != ELFMAG || header.e_ident[EI_CLASS] != ELFCLASS64) {
      throw std::runtime_error("it is not a 64-bit ELF file");
    }
    sections_ = array<Elf64_Shdr>(header.e_shoff, header.e_shnum);
  }

  template <typename T>
  T& at(size_t offset) {
    return array<T>(offset, 1)[0];
  }

  template <typename T>
  std::span<T> entries(Elf64_Word type) {
    return array<T>(section(type).sh_offset, section(type).sh_size / sizeof(T));
  }

  const Elf64_Shdr& section(Elf64_Word type) const {
    for (const Elf64_Shdr& section : sections_) {
      if (section.sh_type == type) return section;
    }
    throw std::runtime_error("it lacks a section that a shared library has");
  }

  std::string_view dynamic_name(size_t offset) {
    return &at<char>(sections_[section(SHT_DYNSYM).sh_link].sh_offset + offset);
  }

  // By way of a new file, since a process may have the old one mapped.
  void write(const std::filesystem::path& path) const {
    const std::filesystem::path partial = path.string() + ".partial";
    std::filesystem::create_directories(path.parent_path());
    std::ofstream file;
    file.exceptions(std::ios::failbit | std::ios::badbit);
    file.open(partial, std::ios::binary);
    file.write(bytes_.data(), std::ssize(bytes_));
    file.close();
    std::filesystem::rename(partial, path);
  }

 private:
  template <typename T>
  std::span<T> array(size_t offset, size_t count) {
    if (offset > bytes_.size() || count > (bytes_.size() - offset) / sizeof(T)) {
      throw std::runtime_error("it is truncated");
    }
    return {reinterpret_cast<T*>(bytes_.data() + offset), count};
  }

  std::vector<char> bytes_;
  std::span<Elf64_Shdr> sections_;
};

Elf64_Vernaux* find_needed_version(ElfFile& elf, std::string_view name) {
  const Elf64_Shdr& needs = elf.section(SHT_GNU_verneed);
  size_t need = needs.sh_offset;
  for (size_t i = 0; i < needs.sh_info; ++i, need += elf.at<Elf64_Verneed>(need).vn_next) {
    size_t entry = need + elf.at<Elf64_Verneed>(need).vn_aux;
    for (size_t j = 0; j < elf.at<Elf64_Verneed>(need).vn_cnt; ++j) {
      auto& version = elf.at<Elf64_Vernaux>(entry);
      if (elf.dynamic_name(version.vna_name) == name) return &version;
      entry += version.vna_next;
    }
  }
  return nullptr;
}

void drop_new_cxxabi(ElfFile& elf) {
  Elf64_Vernaux* newest = find_needed_version(elf, "CXXABI_1.3.15");
  const Elf64_Vernaux* oldest = find_needed_version(elf, "CXXABI_1.3");
  if (newest == nullptr || oldest == nullptr) return;
  const auto symbols = elf.entries<Elf64_Sym>(SHT_DYNSYM);
  const auto versions = elf.entries<Elf64_Versym>(SHT_GNU_versym);
  for (size_t i = 0; i < versions.size(); ++i) {
    if (versions[i] != newest->vna_other) continue;
    if (const auto name = elf.dynamic_name(symbols[i].st_name); name != "__cxa_call_terminate") {
      throw std::runtime_error(std::string(name) + " needs CXXABI_1.3.15, and dlop does not supply it");
    }
    versions[i] = VER_NDX_GLOBAL;
  }
  // No symbol uses the entry now, and it repeats a requirement that every libstdc++ meets.
  newest->vna_name = oldest->vna_name;
  newest->vna_hash = oldest->vna_hash;
}

void prefer_own_symbols(ElfFile& elf) {
  for (Elf64_Dyn& entry : elf.entries<Elf64_Dyn>(SHT_DYNAMIC)) {
    if (entry.d_tag == DT_FLAGS) entry.d_un.d_val |= DF_SYMBOLIC;
    if (entry.d_tag == DT_BIND_NOW) entry.d_tag = DT_SYMBOLIC;  // DT_FLAGS_1 says the same
  }
}

}  // namespace

int main(int count, char** arguments) {
  if (count != 3) {
    std::fputs("usage: copy_libdnnl FROM TO\n", stderr);
    return 2;
  }
  try {
    ElfFile elf(arguments[1]);
    drop_new_cxxabi(elf);
    prefer_own_symbols(elf);
    elf.write(arguments[2]);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "cannot copy %s: %s\n", arguments[1], error.what());
    return 1;
  }
}

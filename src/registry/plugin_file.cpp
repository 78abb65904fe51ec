#include "registry/plugin_file.h"

#include <elf.h>
#include <fmt/format.h>
#include <sys/stat.h>

#include <cerrno>
#include <cstring>
#include <filesystem>
#include <fstream>

#include "base/error.h"

namespace dlop::impl {
namespace {

#if defined(__x86_64__)
constexpr Elf64_Half kOwnMachine = EM_X86_64;
#elif defined(__aarch64__)
constexpr Elf64_Half kOwnMachine = EM_AARCH64;
#else
#error "dlop runs on x86-64 and AArch64"
#endif

std::string machine_name(Elf64_Half machine) {
  switch (machine) {
    case EM_X86_64:
      return "x86-64";
    case EM_AARCH64:
      return "AArch64";
    case EM_386:
      return "32-bit x86";
    case EM_ARM:
      return "32-bit Arm";
    case EM_PPC64:
      return "POWER";
    case EM_RISCV:
      return "RISC-V";
    default:
      return fmt::format("ELF machine {}", machine);
  }
}

[[noreturn]] void refuse_with_errno() { refuse("{}", std::generic_category().message(errno)); }

void check_elf(const char* path, uint64_t size) {
  std::ifstream file(path, std::ios::binary);
  if (!file) refuse_with_errno();
  const auto check_extent = [&](uint64_t offset, uint64_t length) {
    if (offset > size || length > size - offset) {
      refuse("it is truncated: it has {} bytes, but its headers need {}", size, offset + length);
    }
  };

  Elf64_Ehdr header{};
  file.read(reinterpret_cast<char*>(&header), sizeof header);
  if (size == 0) refuse("it is empty, so it is not a plugin");
  if (std::memcmp(header.e_ident, ELFMAG, std::min<size_t>(size, SELFMAG)) != 0) {
    refuse("it is not a shared library (no ELF header); `dlop build` compiles source into one");
  }
  check_extent(0, sizeof header);
  if (header.e_machine != kOwnMachine || header.e_ident[EI_CLASS] != ELFCLASS64) {
    refuse("it was built for another architecture: {}{}, while this machine is {}",
           machine_name(header.e_machine), header.e_machine == kOwnMachine ? " with 32-bit pointers" : "",
           machine_name(kOwnMachine));
  }
  if (header.e_type != ET_DYN || header.e_phentsize != sizeof(Elf64_Phdr)) {
    refuse("it is not a shared library, but another kind of ELF file");
  }
  check_extent(header.e_phoff, uint64_t{header.e_phnum} * sizeof(Elf64_Phdr));
  file.seekg(static_cast<std::streamoff>(header.e_phoff));
  for (int i = 0; i < header.e_phnum; ++i) {
    Elf64_Phdr segment{};
    file.read(reinterpret_cast<char*>(&segment), sizeof segment);
    if (segment.p_type == PT_LOAD) check_extent(segment.p_offset, segment.p_filesz);
  }
  // The loader never reads the section headers, but they come last, so they show any cut at all.
  check_extent(header.e_shoff, uint64_t{header.e_shnum} * header.e_shentsize);
}

}  // namespace

PluginFile examine_plugin_file(const char* path) {
  struct stat status{};
  if (stat(path, &status) != 0) refuse_with_errno();
  if (!S_ISREG(status.st_mode))
    refuse("it is {}", S_ISDIR(status.st_mode) ? "a folder, not a plugin" : "not a regular file");
  check_elf(path, status.st_size);
  return {std::filesystem::canonical(path),
          {status.st_dev, status.st_ino},
          {status.st_size, status.st_mtim.tv_sec * 1'000'000'000 + status.st_mtim.tv_nsec}};
}

}  // namespace dlop::impl

#include "check/base/stack.h"

#include <dlfcn.h>
#include <link.h>
#include <unistd.h>
#include <unwind.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <map>
#include <span>
#include <sstream>
#include <utility>

#include "check/base/text.h"

namespace dlop::impl::check {
namespace {

Stack* recorded = nullptr;
std::vector<std::string> plugin_files;

_Unwind_Reason_Code add_frame(_Unwind_Context* context, void* /*unused*/) {
  int was_interrupted = 0;
  // A return address may be on the line after its call.
  uintptr_t address = _Unwind_GetIPInfo(context, &was_interrupted);
  if (was_interrupted == 0) --address;
  Dl_info symbol{};
  void* file = nullptr;
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  if (dladdr1(reinterpret_cast<void*>(address), &symbol, &file, RTLD_DL_LINKMAP) != 0) {
    const auto& loaded = *static_cast<const link_map*>(file);
    Stack::Frame& frame = recorded->frames[recorded->size++];
    frame.address = address - loaded.l_addr;
    std::string_view(loaded.l_name).copy(frame.file, sizeof frame.file - 1);
  }
  return recorded->size < std::size(recorded->frames) ? _URC_NO_REASON : _URC_END_OF_STACK;
}

struct Source {
  std::string function;
  std::string line;  // "file:number", or empty if that is unknown
};

// "ns::f" for "void ns::f<float>(int)", and "a lambda in f" for "f(int)::{lambda()#1}::operator()() const".
std::string short_name(std::string name) {
  constexpr std::string_view kAnonymous = "(anonymous namespace)::";
  for (size_t at = 0; (at = name.find(kAnonymous)) != name.npos;) name.erase(at, kAnonymous.size());
  if (name.starts_with("operator()")) return "a lambda";
  const bool is_lambda = name.find("::operator()") != name.npos &&
                         (name.find("::{lambda") != name.npos || name.find("::$_") != name.npos);
  std::string plain;
  int depth = 0;
  for (const char c : name) {
    if (plain.ends_with("operator")) return name;
    if (depth == 0 && c == '(') break;
    depth += c == '<';
    if (depth == 0) c == ' ' ? plain.clear() : plain.push_back(c);
    depth -= c == '>';
  }
  return is_lambda ? "a lambda in " + plain : plain;
}

// The function at an address, and those that it is inlined into. Nothing if there is no addr2line.
const std::vector<Source>& sources_at(const std::string& file, uintptr_t address) {
  // To shrink a call is to die at one place many times.
  static std::map<std::pair<std::string, uintptr_t>, std::vector<Source>> known;
  const auto [entry, is_new] = known.try_emplace({file, address});
  if (!is_new) return entry->second;
  // At first, addr2line names an inlined lambda or static function after its caller. Its second answer is
  // right.
  const std::string command =
      text("exec 2>/dev/null; addr2line -aCfi -e {0} {1:#x} {1:#x}", shell_word(file), address);
  std::string printed;
  if (FILE* const pipe = popen(command.c_str(), "r")) {  // NOLINT(bugprone-command-processor)
    for (int c = 0; (c = std::fgetc(pipe)) != EOF;) printed += static_cast<char>(c);
    pclose(pipe);
  }
  const std::string heading = printed.substr(0, printed.find('\n') + 1);
  std::istringstream lines(printed.substr(printed.rfind(heading) + heading.size()));
  for (std::string function, line; std::getline(lines, function) && std::getline(lines, line);) {
    line = line.substr(0, line.rfind(" (discriminator "));
    const bool has_line = !line.starts_with("??") && !line.ends_with(":?") && !line.ends_with(":0");
    entry->second.push_back({short_name(function), has_line ? line : ""});
  }
  return entry->second;
}

// Whether it is code from dlop's headers or the system's.
bool is_borrowed(const Source& source) {
  constexpr std::string_view kFolders[] = {"/dlop/plugin/", "/include/c++/", "/usr/include/", "/lib/gcc/",
                                           "/lib/clang/"};
  return std::ranges::any_of(kFolders, [&](auto folder) { return source.line.find(folder) != folder.npos; });
}

bool is_plugin(const std::string& file) {
  return std::ranges::any_of(plugin_files, [&](const std::string& path) {
    std::error_code ignored;
    return std::filesystem::equivalent(path, file, ignored);
  });
}

}  // namespace

void record_stack_in(Stack& stack) {
  if (std::exchange(recorded, &stack) != nullptr) return;  // a worker's worker has inherited the handlers
  static char spare[1 << 17];                              // for when the stack has overflowed
  const stack_t other{.ss_sp = spare, .ss_flags = 0, .ss_size = sizeof spare};
  sigaltstack(&other, nullptr);
  struct sigaction action{};
  action.sa_handler = die_of_signal;
  action.sa_flags = SA_ONSTACK;
  for (const int signal : {SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGTRAP})
    sigaction(signal, &action, nullptr);
}

void record_stack() {
  if (recorded != nullptr && !recorded->is_taken.exchange(true)) _Unwind_Backtrace(add_frame, nullptr);
}

void die_of_signal(int signal) {
  // Other threads wait for the first. That one comes again if its stack is too broken to follow.
  static std::atomic<int> first;
  thread_local bool is_first = false;
  if (int none = 0; first.compare_exchange_strong(none, signal)) is_first = true;
  while (!is_first) pause();  // NOLINT(bugprone-infinite-loop)
  record_stack();
  std::signal(first, SIG_DFL);
  std::raise(first);
}

void set_plugin_files(std::vector<std::string> paths) { plugin_files = std::move(paths); }

std::string describe(const Stack& stack) {
  constexpr size_t kMostShown = 6;
  std::vector<std::string> places;
  std::vector<std::string> offsets;  // which must do if there are no lines
  const char* advice = "For lines, build it with -g1 and do not strip it";
  bool has_lines = false;
  for (const auto& frame : std::span(stack.frames, std::min<size_t>(stack.size, std::size(stack.frames)))) {
    const std::string file(frame.file, strnlen(frame.file, sizeof frame.file));
    if (!is_plugin(file)) continue;
    offsets.push_back(text("{}+{:#x}", std::filesystem::path(file).filename().string(), frame.address));
    const std::vector<Source>& sources = sources_at(file, frame.address);
    if (sources.empty()) advice = "For lines, install addr2line, which is a part of binutils";
    for (const Source& source : sources) {
      has_lines |= !source.line.empty();
      if (!source.line.empty() && !is_borrowed(source))
        places.push_back(text("{}, at {}", source.function, source.line));
    }
  }
  if (!has_lines) places = std::move(offsets);
  if (places.empty()) return "";
  places.erase(std::unique(places.begin(), places.end()), places.end());  // as in a recursion
  places.resize(std::min(places.size(), kMostShown));
  return text("\nin {}{}{}", join(places, "\nfrom "), has_lines ? "" : "\n", has_lines ? "" : advice);
}

}  // namespace dlop::impl::check

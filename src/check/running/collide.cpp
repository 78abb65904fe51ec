#include "check/running/collide.h"

#include <alloca.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdint>
#include <cstring>

#include "check/running/interleave.h"

namespace dlop::impl::check {

#if defined(__x86_64__) && !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)

namespace {

// A piece of memory that the scout has changed. Its changed pages are read-only, so that a write traps.
struct Watched {
  std::span<char> bytes;
  std::vector<char> changes;  // not 0 for each byte that the scout changed
  char* first_page = nullptr;
  char* end_of_pages = nullptr;
  int patience = 64;  // for writes to other bytes of those pages, each of which takes two signals

  bool covers(const char* address) const { return first_page <= address && address < end_of_pages; }
  // A sum may change in any of its bytes.
  bool is_shared(const char* address) const {
    const ptrdiff_t width = reinterpret_cast<uintptr_t>(address) % 8 == 0 ? 8 : 4;
    const auto at = [&](ptrdiff_t offset) {
      return changes.begin() + std::clamp(address - bytes.data() + offset, ptrdiff_t{0}, std::ssize(changes));
    };
    return std::any_of(at(0), at(width), [](char change) { return change != 0; });
  }
};

struct Watch {
  std::vector<Watched> pieces;
  WaitingThread other;
  struct sigaction outer_fault{};
  struct sigaction outer_trap{};

  void protect(int protection) const {
    for (const Watched& piece : pieces) {
      if (piece.patience > 0) mprotect(piece.first_page, piece.end_of_pages - piece.first_page, protection);
    }
  }
};

Watch* watch = nullptr;

// How many bytes an instruction reads and writes back with no `lock`, as `total += n` compiles to; else 0.
int unlocked_update_width(const unsigned char* code) {
  int width = 4;
  if (*code == 0x66) width = 2, ++code;
  if ((*code & 0xf0) == 0x40) width = (*code++ & 8) != 0 ? 8 : width;
  const int operation = code[1] >> 3 & 7;
  const bool updates = (code[0] < 0x38 && (code[0] & 6) == 0) ||                  // add, or, and, sub, xor
                       (code[0] >= 0x80 && code[0] <= 0x83 && operation != 7) ||  // those with a constant
                       (code[0] >= 0xfe && operation < 2);                        // inc and dec
  return !updates ? 0 : (code[0] & 1) == 0 ? 1 : width;
}

void on_write(int /*signal*/, siginfo_t* info, void* context) {
  auto* const address = static_cast<char*>(info->si_addr);
  const auto piece = std::ranges::find_if(watch->pieces, [&](auto& each) { return each.covers(address); });
  if (piece == watch->pieces.end()) {
    sigaction(SIGSEGV, &watch->outer_fault, nullptr);  // which gets the fault as it happens again
    return;
  }
  greg_t* const registers = static_cast<ucontext_t*>(context)->uc_mcontext.gregs;
  watch->protect(PROT_READ | PROT_WRITE);
  if (!piece->is_shared(address)) {
    --piece->patience;
    registers[REG_EFL] |= kTrapFlag;
    return;
  }
  const unsigned char* code = nullptr;
  std::memcpy(static_cast<void*>(&code), &registers[REG_RIP], sizeof code);
  // One instruction cannot be paused between its read and its write. To undo the other's write is the same.
  const int width = unlocked_update_width(code);
  char read[8];
  std::memcpy(read, address, width);
  watch->other.let_it_run();
  std::memcpy(address, read, width);
}

void after_write(int /*signal*/, siginfo_t* /*info*/, void* context) {
  static_cast<ucontext_t*>(context)->uc_mcontext.gregs[REG_EFL] &= ~kTrapFlag;
  watch->protect(PROT_READ);
}

void handle(int signal, void (*handler)(int, siginfo_t*, void*), struct sigaction& outer) {
  struct sigaction action{};
  action.sa_sigaction = handler;
  action.sa_flags = SA_SIGINFO;
  sigaction(signal, &action, &outer);
}

[[gnu::noinline]] void run_watched(std::vector<Watched> pieces, const std::function<void()>& first,
                                   const std::function<void()>& second) {
  Watch here{std::move(pieces), WaitingThread(second)};
  watch = &here;
  handle(SIGSEGV, on_write, here.outer_fault);
  handle(SIGTRAP, after_write, here.outer_trap);
  here.protect(PROT_READ);
  first();
  here.protect(PROT_READ | PROT_WRITE);
  sigaction(SIGSEGV, &here.outer_fault, nullptr);
  sigaction(SIGTRAP, &here.outer_trap, nullptr);
  watch = nullptr;
}

}  // namespace

void collide(const std::vector<std::span<char>>& memory, const std::function<void()>& scout,
             const std::function<void()>& first, const std::function<void()>& second) {
  const size_t page = getpagesize();
  const auto page_of = [&](char* address) { return address - reinterpret_cast<uintptr_t>(address) % page; };
  std::vector<Watched> pieces;
  pieces.reserve(memory.size());
  for (const std::span<char> bytes : memory) pieces.push_back({bytes, {bytes.begin(), bytes.end()}});
  scout();
  for (Watched& piece : pieces) {
    for (size_t at = 0; at < piece.bytes.size(); ++at) {
      piece.changes[at] ^= piece.bytes[at];
      if (piece.changes[at] == 0) continue;
      piece.end_of_pages = page_of(&piece.bytes[at]) + page;
      if (piece.first_page == nullptr) piece.first_page = piece.end_of_pages - page;
    }
  }
  std::erase_if(pieces, [](const Watched& piece) { return piece.first_page == nullptr; });
  // A page of the stack may be watched, and the frames below, a handler's among them, must not share it.
  *static_cast<volatile char*>(alloca(2 * page)) = 0;
  run_watched(std::move(pieces), first, second);
}

#else

void collide(const std::vector<std::span<char>>& /*memory*/, const std::function<void()>& scout,
             const std::function<void()>& first, const std::function<void()>& second) {
  for (const auto* job : {&scout, &first, &second}) (*job)();
}

#endif

}  // namespace dlop::impl::check

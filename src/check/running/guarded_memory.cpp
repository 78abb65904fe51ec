#include "check/running/guarded_memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstring>

#include "base/error.h"
#include "check/base/stack.h"
#include "check/base/worker.h"

namespace dlop::impl::check {
namespace {

constexpr size_t kAddresses = size_t{1} << 37;
constexpr size_t kGuard = size_t{4} << 20;  // on each side of each block
constexpr size_t kVastGuard = size_t{1} << 35;

const GuardedMemory* current = nullptr;

char* reserve(size_t bytes) {
  void* const start = mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED)
    fail(DLOP_OUT_OF_MEMORY, "cannot reserve addresses for tensors: {}", std::strerror(errno));
  return static_cast<char*>(start);
}

char* first_address() {
  static char* const start = reserve(kAddresses);
  return start;
}

size_t round_up(size_t bytes, size_t step) { return (bytes + step - 1) / step * step; }

// The finding for a stray access, worded with no allocation.
class Trespass {
 public:
  Trespass(const Block& block, const char* address, bool writes) {
    const ptrdiff_t offset = address - block.bytes.data();
    const bool inside = offset >= 0 && offset < std::ssize(block.bytes);
    kind = inside                               ? Kind::InputWrite
           : block.use == Block::Use::Workspace ? Kind::WorkspaceOverrun
           : writes                             ? Kind::OutOfBoundsWrite
                                                : Kind::OutOfBoundsRead;
    const char* verb = writes ? "writes" : "reads";
    end_ = inside ? fmt::format_to(words_, "it writes byte {} of {}, which is not mut", offset, block.name)
                  : fmt::format_to(words_, "it {} byte {} of {}, which has {} bytes", verb, offset,
                                   block.name, block.bytes.size());
  }
  std::string_view message() const { return {words_, end_}; }

  Kind kind;

 private:
  char words_[512];
  char* end_;
};

bool is_write([[maybe_unused]] const ucontext_t& context) {
#ifdef __x86_64__
  return (context.uc_mcontext.gregs[REG_ERR] & 2) != 0;
#else
  return false;
#endif
}

void on_fault(int signal, siginfo_t* info, void* context) {
  const auto* address = static_cast<const char*>(info->si_addr);
  for (size_t i = 0; current != nullptr && i < current->blocks().size(); ++i) {
    const Block& block = current->blocks()[i];
    if (address < block.pages.data() - block.guard ||
        address >= block.pages.data() + block.pages.size() + block.guard)
      continue;
    const Trespass trespass(block, address, is_write(*static_cast<ucontext_t*>(context)));
    die_of(trespass.kind, trespass.message());
  }
  die_of_signal(signal);
}

}  // namespace

GuardedMemory::GuardedMemory(Extent extent) : extent_(extent), next_(first_address()) { current = this; }

GuardedMemory::~GuardedMemory() {
  current = nullptr;
  for (const Block& block : blocks_) {
    if (extent_ == Extent::Vast)
      munmap(block.pages.data() - block.guard, block.pages.size() + 2 * block.guard);
  }
  mprotect(first_address(), next_ - first_address(), PROT_NONE);
}

const Block& GuardedMemory::take(std::string name, Block::Use use, size_t bytes, size_t alignment, Edge edge,
                                 uint8_t fill) {
  const size_t size = round_up(bytes, getpagesize());
  const bool vast = extent_ == Extent::Vast;
  const size_t guard = vast && use != Block::Use::Workspace ? kVastGuard : kGuard;
  const size_t step = vast ? 0 : round_up(size, kGuard) + 2 * kGuard;
  char* const pages = (vast ? reserve(size + 2 * guard) : next_) + guard;
  if (step > kAddresses - (next_ - first_address()) || mprotect(pages, size, PROT_READ | PROT_WRITE) != 0) {
    fail(DLOP_OUT_OF_MEMORY, "cannot allocate {} bytes for {}", bytes, name);
  }
  next_ += step;
  if (!vast) std::memset(pages, fill, size);
  char* const start = edge == Edge::Start ? pages : pages + size - round_up(bytes, alignment);
  return blocks_.emplace_back(Block{std::move(name), use, {start, bytes}, {pages, size}, fill, guard});
}

void make_read_only(const Block& block) { mprotect(block.pages.data(), block.pages.size(), PROT_READ); }

void check_margins(const Block& block) {
  const size_t before = block.bytes.data() - block.pages.data();
  for (const std::span<char> margin :
       {block.pages.subspan(before + block.bytes.size()), block.pages.first(before)}) {
    // Comparing it with itself one byte on is quick.
    const auto is_fill = [&](uint8_t byte) { return byte == block.fill; };
    if (margin.empty() ||
        (is_fill(margin[0]) && std::memcmp(margin.data(), margin.data() + 1, margin.size() - 1) == 0))
      continue;
    const Trespass trespass(block, &*std::ranges::find_if_not(margin, is_fill), /*writes=*/true);
    found(trespass.kind, trespass.message());
  }
}

void report_faults() {
  struct sigaction action{};
  action.sa_sigaction = on_fault;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK;
  sigaction(SIGSEGV, &action, nullptr);
}

}  // namespace dlop::impl::check

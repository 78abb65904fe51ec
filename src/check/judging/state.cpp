// What a call leaves behind: in later results, and in the process.
#include <fcntl.h>
#include <malloc.h>
#include <unistd.h>

#include <cstdlib>

#include "check/base/text.h"
#include "check/base/worker.h"
#include "check/judging/probes.h"

namespace dlop::impl::check {
namespace {

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
constexpr bool kSanitized = true;  // so the sanitizer's own records grow
#else
constexpr bool kSanitized = false;
#endif

// Runs `earlier`, and then `test` on the same bound call, twice.
void try_after(const Baseline& test, const std::optional<Case>& earlier, const Setup& before,
               const Setup& after, const std::string& words) {
  if (!earlier) return;
  Runner runner;
  try {
    const Circumstance first(text("in {}", words));
    runner.run(*earlier, before);
  } catch (const Refusal&) {
    return;
  }
  const Circumstance second(text("after {}", words), Kind::StaleState);
  for (int repeat = 0; repeat < 2; ++repeat) test.expect(runner.run(test, after), Kind::StaleState);
}

// The chunks in malloc's cache count as in use, so it is filled first, to count the same each time.
int64_t heap_bytes() {
  constexpr size_t kOfEachSize = 16;
  void* volatile chunks[64 * kOfEachSize];
  for (size_t i = 0; i < std::size(chunks); ++i) chunks[i] = std::malloc(24 + i / kOfEachSize * 16);
  for (void* chunk : chunks) std::free(chunk);
#if __GLIBC_PREREQ(2, 33)
  const auto heap = mallinfo2();
#else
  const auto heap = mallinfo();
#endif
  return static_cast<int64_t>(heap.uordblks) + static_cast<int64_t>(heap.hblkhd);
}

int64_t mapped_bytes() {
  char pages[32] = {};
  const int file = open("/proc/self/statm", O_RDONLY);
  const bool known = read(file, pages, sizeof pages - 1) > 0;
  close(file);
  return known ? std::strtoll(pages, nullptr, 10) * getpagesize() : 0;
}

}  // namespace

void probe_state(const Baseline& test) {
  // With no state of its own it could still cache in a global, which a few calls will show.
  if (!has_state(test.checked->op) && test.seed % 4 != 0) return;
  const auto other = test.vary(Change::Values, test.seed + 1);
  try_after(test, other, {}, {}, "a call with other values at the same addresses");
  const Setup vouched{.identity = 1, .version = 1};
  try_after(test, other, vouched, {.identity = 1, .version = 2},
            "a call with an older version of its inputs");
  try_after(test, other, vouched, {.identity = 10000, .version = 1},
            "a call with inputs of another identity");
  try_after(test, other, vouched, {}, "a call with other, vouched inputs");
  for (const Change change : {Change::Sizes, Change::All}) {
    const auto unlike = test.vary(change, test.seed + 2);
    if (!unlike) continue;
    try_after(test, unlike, vouched, {.identity = 1, .version = 2},
              text("the call {}", spell(unlike->signature(), unlike->call)));
  }
}

// Caches fill up and stop growing. A leak costs as much in every round.
void probe_leaks(const Baseline& test) {
  if (kSanitized || test.checked->waives(Kind::Leak)) return;
  // The allocator's own caches vary with the number of tensors.
  const int64_t least = std::max<int64_t>(8, std::ssize(test.results));
  int64_t lost = 0;
  for (const int64_t cycles : {4, 16, 64, 256}) {
    const int64_t heap = heap_bytes();
    const int64_t mapped = mapped_bytes();
    for (int64_t i = 0; i < cycles; ++i)
      run(test, {.identity = 1, .version = static_cast<uint64_t>(cycles + i)});
    const int64_t from_heap = (heap_bytes() - heap) / cycles;
    const int64_t from_maps = (mapped_bytes() - mapped) / cycles;
    if (from_heap < least && from_maps < getpagesize()) return;
    lost = from_heap >= least ? from_heap : from_maps;
  }
  found(Kind::Leak, text("about {} bytes are never freed, for each call or each state", lost));
}

}  // namespace dlop::impl::check

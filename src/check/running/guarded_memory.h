// The memory that kernels get. Each block lies between pages that cannot be touched, so that in a worker an
// access out of bounds ends with a finding that names the tensor.
#pragma once

#include <cstdint>
#include <deque>
#include <span>
#include <string>

namespace dlop::impl::check {

// Which end of a block touches its guard. The other has a margin, up to the end of the page.
enum class Edge { End, Start };

struct Block {
  enum class Use { Input, Written, Workspace };
  std::string name;  // for messages
  Use use;
  std::span<char> bytes;
  std::span<char> pages;
  uint8_t fill;
  size_t guard;  // bytes on each side of the pages
};

// Vast blocks are zeros that take no memory until they are written. Their guards reach as far as an index
// that has wrapped around in 32 bits.
enum class Extent { Usual, Vast };

// The blocks of one run. One of these exists at a time, and each reuses the addresses of the last, as an
// allocator would.
class GuardedMemory {
 public:
  explicit GuardedMemory(Extent extent);
  GuardedMemory(const GuardedMemory&) = delete;
  GuardedMemory& operator=(const GuardedMemory&) = delete;
  ~GuardedMemory();

  // The block and its margin hold `fill`, unless it is vast.
  const Block& take(std::string name, Block::Use use, size_t bytes, size_t alignment, Edge edge,
                    uint8_t fill);
  Extent extent() const { return extent_; }
  const std::deque<Block>& blocks() const { return blocks_; }

 private:
  Extent extent_;
  std::deque<Block> blocks_;
  char* next_;
};

void make_read_only(const Block& block);

// Throws a finding if a margin has been written.
void check_margins(const Block& block);

// From now on, a touch of a guard or a write to a read-only block ends the worker with a finding.
void report_faults();

}  // namespace dlop::impl::check

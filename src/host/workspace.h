#pragma once

#include <dlop/host.h>

#include <vector>

#include "host/context.h"

namespace dlop::impl {

// A bound call's scratch memory, handed out and taken back as a stack. Small blocks on the CPU are
// kept between runs, up to a bound. All else goes back at once, to allocators that cache.
class Workspace {
 public:
  struct Mark {
    size_t block = 0;
    size_t used = 0;
    size_t loans = 0;
  };

  explicit Workspace(Context& context) : services_(context.services()), spare_(context.spare_memory()) {}
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;
  ~Workspace();

  void* take(Backend& backend, DLDevice device, void* stream, size_t bytes);

  Mark mark() const { return top_; }
  // Takes back all that was handed out since `mark`.
  void rewind(Mark mark) noexcept;
  // Ends a run.
  void reset() noexcept;

 private:
  struct Block {
    char* memory;
    size_t size;
  };
  struct Loan {
    void* memory;
    size_t bytes;
    Backend* backend;  // null if it is the embedder's
    DLDevice device;
    void* stream;
  };

  void* take_kept(size_t bytes);
  bool borrow_from_embedder(Loan& loan);

  const DlopServices& services_;
  SpareMemory& spare_;
  std::vector<Block> blocks_;
  std::vector<Loan> loans_;
  Mark top_;
};

}  // namespace dlop::impl

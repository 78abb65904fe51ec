#pragma once

#include <dlop/host.h>

#include <vector>

#include "backend/backend.h"

namespace dlop::impl {

// A bound call's scratch memory, handed out and taken back as a stack. The CPU's own is kept between
// runs, up to a bound. A device's and an embedder's go back at once, to allocators that cache.
class Workspace {
 public:
  struct Mark {
    size_t block = 0;
    size_t used = 0;
    size_t loans = 0;
  };

  explicit Workspace(const DlopServices& services) : services_(services) {}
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
    Backend* backend;  // null if it is the embedder's
    DLDevice device;
    void* stream;
  };

  void* take_kept(size_t bytes);
  bool borrow_from_embedder(Loan& loan, size_t bytes);

  const DlopServices& services_;
  std::vector<Block> blocks_;
  std::vector<Loan> loans_;
  Mark top_;
};

}  // namespace dlop::impl

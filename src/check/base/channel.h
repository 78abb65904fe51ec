// Tensors and text between two processes. python/dlop/_checking/channel.py is its twin.
#pragma once

#include "check/base/tensor.h"

namespace dlop::impl::check {

// A number is 8 bytes in the machine's order, and a text its length and its bytes. Tensors are their number,
// and for each its rank, or -1 if it is absent; its dtype's code and bits; its sizes; and its bytes as a
// text. It does not own its file. A worker that waits here does not count as hanging.
class Channel {
 public:
  explicit Channel(int file) : file_(file) {}

  void send(std::string_view bytes) const;
  // A sparse one goes as the dense tensor that it stands for, in f64 or c128.
  void send(const Tensors& tensors) const;
  std::string receive_text() const;
  Tensors receive_tensors() const;

 private:
  void write(const void* bytes, size_t count) const;
  void read(void* bytes, size_t count) const;
  int64_t read_number() const;

  int file_;
};

}  // namespace dlop::impl::check

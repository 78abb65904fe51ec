#include "check/base/channel.h"

#include <poll.h>
#include <unistd.h>

#include "base/error.h"
#include "check/base/worker.h"

namespace dlop::impl::check {

void Channel::write(const void* bytes, size_t count) const {
  for (size_t done = 0; done < count;) {
    const ssize_t more = ::write(file_, static_cast<const char*>(bytes) + done, count - done);
    if (more < 0) fail(DLOP_FAILED, "the checker's other process is gone");
    done += more;
  }
}

void Channel::read(void* bytes, size_t count) const {
  for (size_t done = 0; done < count;) {
    for (pollfd ready{file_, POLLIN, 0}; poll(&ready, 1, 20) <= 0;) heartbeat();
    const ssize_t more = ::read(file_, static_cast<char*>(bytes) + done, count - done);
    if (more <= 0) fail(DLOP_FAILED, "the checker's other process is gone");
    done += more;
  }
}

int64_t Channel::read_number() const {
  int64_t number = 0;
  read(&number, sizeof number);
  return number;
}

void Channel::send(std::string_view bytes) const {
  const int64_t size = std::ssize(bytes);
  write(&size, sizeof size);
  write(bytes.data(), bytes.size());
}

void Channel::send(const Tensors& tensors) const {
  std::string all;
  const auto add = [&](int64_t number) { all.append(reinterpret_cast<const char*>(&number), sizeof number); };
  add(std::ssize(tensors));
  for (const auto& tensor : tensors) {
    add(tensor ? std::ssize(tensor->shape) : -1);
    if (!tensor) continue;
    const bool dense = tensor->format == DLOP_FORMAT_DENSE;
    const DLDataType dtype = dense ? tensor->dtype : widest_like(tensor->dtype);
    const std::vector<char>& bytes = dense ? tensor->bytes : widened(*tensor).bytes;
    for (const int64_t number : {dtype.code, dtype.bits}) add(number);
    for (const int64_t size : tensor->shape) add(size);
    add(std::ssize(bytes));
    all.append(bytes.begin(), bytes.end());
  }
  write(all.data(), all.size());
}

std::string Channel::receive_text() const {
  std::string bytes(read_number(), '\0');
  read(bytes.data(), bytes.size());
  return bytes;
}

Tensors Channel::receive_tensors() const {
  Tensors tensors(read_number());
  for (auto& tensor : tensors) {
    const int64_t rank = read_number();
    if (rank < 0) continue;
    int64_t type[2];
    read(type, sizeof type);
    tensor = {"", {static_cast<uint8_t>(type[0]), static_cast<uint8_t>(type[1]), 1}, Dims(rank)};
    read(tensor->shape.data(), rank * sizeof(int64_t));
    tensor->bytes.resize(read_number());
    read(tensor->bytes.data(), tensor->bytes.size());
  }
  return tensors;
}

}  // namespace dlop::impl::check

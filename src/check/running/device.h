// What the checker needs of a GPU. Each type is a module, `dlop/check_<device type's name>.so` beside
// libdlop.
#pragma once

#include <lib_api.h>

#include <optional>
#include <span>
#include <string>

namespace dlop::impl::check {

// One device and one stream of its own, which does not wait for the default stream. It fails by throwing
// Error.
class Device {
 public:
  virtual ~Device() = default;

  virtual DLDevice id() const = 0;
  virtual void* stream() const = 0;

  // Aligned to 256 bytes, and usable at once. It lasts until `release_all`, and may be called under capture.
  virtual char* allocate(size_t bytes) = 0;
  virtual void release_all() noexcept = 0;

  // These two are in the order of the stream, and do not wait for it.
  virtual void upload(std::span<const char> from, char* to) = 0;
  virtual void fill(char* to, uint8_t byte, size_t count) = 0;
  // After `finish`.
  virtual void download(const char* from, std::span<char> to) = 0;

  // Until `finish`, the stream lags behind any other.
  virtual void hold() = 0;
  // Waits for every stream. Returns what went wrong on the device, if anything did.
  virtual std::optional<std::string> finish() = 0;

  virtual void begin_capture() = 0;
  // Returns why the capture is spoilt, if it is.
  virtual std::optional<std::string> end_capture() = 0;
  virtual void replay() = 0;
};

}  // namespace dlop::impl::check

// The export of a device's module.
extern "C" __attribute__((visibility("default"))) dlop::impl::check::Device* dlop_check_device_entry();

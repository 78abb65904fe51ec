// The checker's module for the simulated device, over the driver's functions.
#include <dlfcn.h>

#include <filesystem>
#include <vector>

#include "base/error.h"
#include "check/running/device.h"

namespace simulated {
namespace {

// Globally, since plugins look for `simulated_launch` that way.
void* open_driver() {
  const auto folder = std::filesystem::read_symlink("/proc/self/exe").parent_path();
  void* driver = dlopen((folder / "dlop/backend_ext_dev.so").c_str(), RTLD_NOW | RTLD_GLOBAL);
  if (driver == nullptr) dlop::impl::fail(DLOP_LOAD_FAILED, "{}", dlerror());
  return driver;
}

class CheckedDevice final : public dlop::impl::check::Device {
 public:
  CheckedDevice() : driver_(open_driver()), stream_(call<void*>("new_stream", 0)) {
    call("expect_stream", 0, stream_);
  }

  DLDevice id() const override { return {kDLExtDev, 0}; }
  void* stream() const override { return stream_; }

  char* allocate(size_t bytes) override { return taken_.emplace_back(call<char*>("allocate", 0, bytes)); }
  void release_all() noexcept override {
    for (char* memory : taken_) call("release", memory, stream_);
    taken_.clear();
    call("synchronize", stream_);
  }

  void upload(std::span<const char> from, char* to) override {
    call("upload", to, from.data(), from.size(), stream_);
  }
  void fill(char* to, uint8_t byte, size_t count) override {
    upload(std::string(count, static_cast<char>(byte)), to);
  }
  void download(const char* from, std::span<char> to) override {
    call("download", to.data(), from, to.size(), stream_);
  }

  // The stream always lags, since it runs only when it is waited for, and last.
  void hold() override {}
  // The machine's report of a wrong stream is dropped: a GPU makes none, so the checker must see that for
  // itself.
  std::optional<std::string> finish() override {
    call("synchronize", nullptr);
    call("synchronize", stream_);
    return reported("work touched memory");
  }

  void begin_capture() override { call("begin_capture", stream_); }
  std::optional<std::string> end_capture() override {
    graph_ = call<void*>("end_capture", stream_);
    return reported("a wait spoilt a capture");
  }
  void replay() override { call("replay", graph_, stream_); }

 private:
  template <typename Result = void, typename... Args>
  Result call(const std::string& name, Args... args) const {
    return reinterpret_cast<Result (*)(Args...)>(dlsym(driver_, ("simulated_" + name).c_str()))(args...);
  }

  std::optional<std::string> reported(const char* start) const {
    const std::string faults = call<const char*>("take_faults");
    const size_t at = faults.find(start);
    if (at == std::string::npos) return {};
    return faults.substr(at, faults.find('\n', at) - at);
  }

  void* driver_;
  void* stream_;
  void* graph_ = nullptr;
  std::vector<char*> taken_;
};

}  // namespace
}  // namespace simulated

dlop::impl::check::Device* dlop_check_device_entry() { return new simulated::CheckedDevice; }

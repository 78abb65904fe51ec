#include "xla/site_cache.h"

#include <algorithm>
#include <atomic>
#include <utility>

#include "xla/site.h"

namespace dlop::bridge::xla {
namespace {

constexpr size_t kSlots = 2048;
// The slots in which a call may lie. It takes one for each thread that is running it at the same time.
constexpr size_t kWindow = 32;

struct Slot {
  std::atomic<bool> busy = false;
  std::atomic<uint64_t> id = 0;  // 0 without a site; written only while busy
  Site* site = nullptr;          // outlives the process's exit, when XLA's threads may still be running
};

constinit Slot slots[kSlots + kWindow];
constinit std::atomic<size_t> evictions = 0;

class Claim {
 public:
  explicit Claim(Slot& slot) : slot_(slot.busy.exchange(true, std::memory_order_acquire) ? nullptr : &slot) {}
  Claim(const Claim&) = delete;
  Claim& operator=(const Claim&) = delete;
  ~Claim() {
    if (slot_ != nullptr) slot_->busy.store(false, std::memory_order_release);
  }
  explicit operator bool() const { return slot_ != nullptr; }

 private:
  Slot* const slot_;
};

uint64_t given_hash(const XLA_FFI_CallFrame& frame) {
  const bool scalar = frame.attrs.size > 0 && frame.attrs.types[0] == XLA_FFI_AttrType_SCALAR;
  const auto* hash = scalar ? static_cast<const XLA_FFI_Scalar*>(frame.attrs.attrs[0]) : nullptr;
  if (hash == nullptr || hash->dtype != XLA_FFI_DataType_S64) {
    throw std::invalid_argument("dlop: the custom call must start with its hash");
  }
  return *static_cast<const uint64_t*>(hash->value);
}

[[gnu::noinline]] void run_new(const XLA_FFI_CallFrame& frame, DLDeviceType platform, uint64_t id,
                               Slot* window) {
  auto site = std::make_unique<Site>(frame, platform);
  Slot* slot = std::find_if(window, window + kWindow, [](const Slot& each) { return each.id == 0; });
  if (slot == window + kWindow) slot = window + evictions++ % kWindow;
  const Claim claim(*slot);
  if (!claim) return site->run(frame);
  delete std::exchange(slot->site, site.release());
  slot->id = id;
  slot->site->run(frame);
}

}  // namespace

void run_cached(const XLA_FFI_CallFrame& frame, DLDeviceType platform) {
  // A Site that moved between devices would drop its state and plans each time.
  const uint64_t device = platform == kDLCPU ? 0 : 1 + device_ordinal(frame);
  const uint64_t id = (given_hash(frame) + device) | uint64_t{1} << 63;
  Slot* const window = slots + id % kSlots;
  for (Slot* slot = window; slot != window + kWindow; ++slot) {
    if (slot->id.load(std::memory_order_relaxed) != id) continue;
    const Claim claim(*slot);
    if (claim && slot->id.load(std::memory_order_relaxed) == id) return slot->site->run(frame);
  }
  run_new(frame, platform, id, window);
}

}  // namespace dlop::bridge::xla

// What the plans that use oneDNN share. None lets it apply an activation, since its own turn NaN into
// numbers.
#pragma once

#include <mutex>
#include <oneapi/dnnl/dnnl.hpp>

#include "backend/backend.h"
#include "backend/cpu/memory.h"

namespace dlop::impl::cpu {

using Layout = dnnl::memory::desc;

const dnnl::engine& engine();
dnnl::memory::data_type onednn_type(DLDataType dtype);

// Gives this thread's parallel regions a team of exactly this size, which `thread_count` has allowed. With
// fewer threads than it planned for, oneDNN leaves work undone or waits for ever. The settings are put back
// afterwards, since PyTorch shares them.
class TeamScope {
 public:
  explicit TeamScope(int threads);
  TeamScope(const TeamScope&) = delete;
  TeamScope& operator=(const TeamScope&) = delete;
  ~TeamScope();

 private:
  int threads_before_;
  bool resized_;
  bool was_dynamic_;
};

// oneDNN takes locks while it makes a primitive. A fork waits for this one, so no child inherits those.
std::mutex& planning_lock();

// Calls `make`, which makes primitives for so many threads.
template <typename Make>
auto while_planning(int threads, const Make& make) {
  const std::scoped_lock lock(planning_lock());
  const TeamScope team(threads);
  try {
    return make();
  } catch (const dnnl::error& error) {
    fail(error.status == dnnl_out_of_memory ? DLOP_OUT_OF_MEMORY : DLOP_UNSUPPORTED, "oneDNN: {}",
         error.what());
  }
}

// They ask for a scratchpad of ours.
dnnl::primitive_attr attributes();

// Whether oneDNN has more for this than its reference code, which is hundreds of times slower.
bool is_fast(const dnnl::primitive_desc_base& description);

// A primitive with its memory objects, so that running it only sets pointers. It runs on one thread at a
// time.
class Primitive {
 public:
  struct Argument {
    int role;       // DNNL_ARG_*
    Layout layout;  // empty for one that is not used
  };
  Primitive(const dnnl::primitive_desc_base& description, std::initializer_list<Argument> arguments);
  // The same code with memory objects of its own, for another thread.
  Primitive twin() const;
  Primitive(Primitive&&) = default;
  Primitive& operator=(Primitive&&) = default;
  ~Primitive() = default;

  const Layout& layout(size_t argument) const { return arguments_[argument].layout; }
  size_t scratchpad_bytes() const { return arguments_.back().layout.get_size(); }
  // Null if the primitive needs none.
  void* take_scratchpad(Launch& launch) const;

  // `data` is in the order of the constructor's arguments.
  void run(void* scratchpad, std::initializer_list<void*> data) { check(try_run(scratchpad, data)); }
  dnnl_status_t try_run(void* scratchpad, std::initializer_list<void*> data) noexcept;
  static void check(dnnl_status_t status);

 private:
  Primitive(dnnl::primitive primitive, std::vector<Argument> arguments);

  dnnl::primitive primitive_;
  std::vector<Argument> arguments_;  // the scratchpad is last
  dnnl::stream stream_;
  std::vector<dnnl::memory> memories_;  // empty where not used
  std::vector<dnnl_exec_arg_t> used_;
};

// Its data is the source and the destination.
Primitive make_reorder(const Layout& from, const Layout& to);

// The parts of a weight that never changes, one after another, each in a layout of oneDNN's.
struct Arranged final : KeptCopy::Content {
  // What `kept` holds if that is so many parts in this layout. Otherwise `fill(memory)` makes them.
  template <typename Fill>
  static const Arranged& in(KeptCopy& kept, const Layout& layout, int64_t parts, const Fill& fill) {
    const auto* found = kept.find<Arranged>();
    if (found != nullptr && found->parts == parts && found->layout == layout) return *found;
    return kept.make<Arranged>(layout, parts, fill);
  }
  // Each part has this much room after it. A convolution over many channels that fill no whole vector reads
  // up to 15 more of 64 filters, and multiplies them by zeros, so what it finds there must be finite.
  static constexpr size_t kTail = 4096;
  static size_t part_bytes(const Layout& layout) { return (layout.get_size() + 63) / 64 * 64 + kTail; }

  template <typename Fill>
  Arranged(const Layout& of_part, int64_t count, const Fill& fill)
      : layout(of_part), parts(count), memory(count * part_bytes(of_part)) {
    fill(memory.data());
  }

  Layout layout;
  int64_t parts;
  AlignedBytes memory;
};

}  // namespace dlop::impl::cpu

#include "backend/cpu/onednn/primitive.h"

#include <omp.h>
#include <oneapi/dnnl/dnnl_debug.h>
#include <pthread.h>

namespace dlop::impl::cpu {
namespace {

// A primitive holds up to 2 MB of code, and oneDNN's cache would keep 1,024. Plans keep their own, so the
// cache need only let the layers of a model share what each has just made.
constexpr int kCachedPrimitives = 32;

constinit std::mutex planning;

[[gnu::constructor]] void watch_forks() {
  pthread_atfork([] { planning.lock(); }, [] { planning.unlock(); }, [] { planning.unlock(); });
}

}  // namespace

std::mutex& planning_lock() { return planning; }

const dnnl::engine& engine() {
  static const auto* const cpu = [] {
    dnnl::set_primitive_cache_capacity(kCachedPrimitives);
    return new dnnl::engine(dnnl::engine::kind::cpu, 0);  // plans may outlive statics
  }();
  return *cpu;
}

dnnl::memory::data_type onednn_type(DLDataType dtype) {
  using enum dnnl::memory::data_type;
  if (dtype == kF32) return f32;
  if (dtype == kF16) return f16;
  if (dtype == kBf16) return bf16;
  if (dtype == kI8) return s8;
  return dtype == kU8 ? u8 : undef;
}

TeamScope::TeamScope(int threads)
    : threads_before_(omp_get_max_threads()),
      resized_(threads != threads_before_),
      was_dynamic_(omp_get_dynamic() != 0) {
  if (resized_) omp_set_num_threads(threads);
  if (was_dynamic_) omp_set_dynamic(0);
}

TeamScope::~TeamScope() {
  if (resized_) omp_set_num_threads(threads_before_);
  if (was_dynamic_) omp_set_dynamic(1);
}

dnnl::primitive_attr attributes() {
  dnnl::primitive_attr result;
  result.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  return result;
}

bool is_fast(const dnnl::primitive_desc_base& description) {
  return description && !std::string_view(description.impl_info_str()).starts_with("ref");
}

Primitive::Primitive(const dnnl::primitive_desc_base& description, std::initializer_list<Argument> arguments)
    : Primitive(dnnl::primitive(description.get()), [&] {
        std::vector<Argument> all = arguments;
        all.push_back({DNNL_ARG_SCRATCHPAD, description.scratchpad_desc()});
        return all;
      }()) {}

Primitive::Primitive(dnnl::primitive primitive, std::vector<Argument> arguments)
    : primitive_(std::move(primitive)), arguments_(std::move(arguments)), stream_(engine()) {
  for (const Argument& argument : arguments_) {
    dnnl::memory& memory = memories_.emplace_back();
    if (argument.layout.is_zero()) continue;
    memory = dnnl::memory(argument.layout, engine(), DNNL_MEMORY_NONE);
    used_.push_back({argument.role, memory.get()});
  }
}

Primitive Primitive::twin() const { return {primitive_, arguments_}; }

void* Primitive::take_scratchpad(Launch& launch) const {
  const size_t bytes = scratchpad_bytes();
  return bytes > 0 ? launch.workspace(bytes) : nullptr;
}

dnnl_status_t Primitive::try_run(void* scratchpad, std::initializer_list<void*> data) noexcept try {
  for (size_t i = 0; i < memories_.size(); ++i) {
    if (memories_[i]) memories_[i].set_data_handle(i < data.size() ? data.begin()[i] : scratchpad);
  }
  // On OpenMP, the work is done when this returns.
  return dnnl_primitive_execute(primitive_.get(), stream_.get(), static_cast<int>(used_.size()),
                                used_.data());
} catch (const dnnl::error& error) {
  return error.status;
} catch (const std::bad_alloc&) {
  return dnnl_out_of_memory;
}

void Primitive::check(dnnl_status_t status) {
  if (status == dnnl_success) return;
  fail(status == dnnl_out_of_memory ? DLOP_OUT_OF_MEMORY : DLOP_FAILED, "oneDNN failed with {}",
       dnnl_status2str(status));
}

Primitive make_reorder(const Layout& from, const Layout& to) {
  return {dnnl::reorder::primitive_desc(engine(), from, engine(), to, attributes()),
          {{DNNL_ARG_FROM, from}, {DNNL_ARG_TO, to}}};
}

}  // namespace dlop::impl::cpu

#include "check/running/vast_call.h"

#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/time.h>

#include <csignal>
#include <ctime>
#include <utility>

#include "check/base/worker.h"
#include "check/running/runner.h"

namespace dlop::impl::check {
namespace {

constexpr int64_t kHugePage = 2 << 20;
constexpr long kMostKilobytes = 1 << 20;

// What a timer looks after while the op runs.
struct Watch {
  std::vector<std::span<char>> lost;  // the parts of the written tensors that are far from their ends
  std::clock_t end;
  bool has_lost = false;
};
Watch* watch = nullptr;

void on_tick(int /*signal*/) {
  if (watch == nullptr) return;
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  if (std::clock() > watch->end || usage.ru_maxrss > kMostKilobytes) give_up();
  heartbeat();
  for (const std::span<char> part : watch->lost) {
    if (!std::exchange(watch->has_lost, true)) tell(kLoses);  // which is too short to allocate
    madvise(part.data(), part.size(), MADV_DONTNEED);
  }
}

class Ticking {
 public:
  explicit Ticking(Watch& watched) {
    watch = &watched;
    struct sigaction action{};
    action.sa_handler = on_tick;
    action.sa_flags = SA_RESTART;
    sigaction(SIGPROF, &action, nullptr);
    const itimerval often{{0, 4000}, {0, 4000}};
    setitimer(ITIMER_PROF, &often, nullptr);
  }
  Ticking(const Ticking&) = delete;
  Ticking& operator=(const Ticking&) = delete;
  ~Ticking() {
    const itimerval never{};
    setitimer(ITIMER_PROF, &never, nullptr);
    watch = nullptr;
  }
};

const Dims* shape_of(const Case& test, size_t at) {
  if (at < test.outputs.size()) return test.outputs[at] ? &test.outputs[at]->dims : nullptr;
  const auto& input = test.inputs[at - test.outputs.size()];
  return input ? &input->shape : nullptr;
}

const TensorSpec& spec_of(const Case& test, size_t at) {
  return at < test.outputs.size()
             ? spec_at(test.signature().outputs, at, test.outputs.size())
             : spec_at(test.signature().inputs, at - test.outputs.size(), test.inputs.size());
}

// The part of a tensor that comes after the zeros.
DlopTensor end_of(const DLTensor& tensor, int dim, int64_t zeros, View& view) {
  view.assign(tensor);
  if (dim >= 0) {
    view.shape[dim] -= zeros;
    view.data = static_cast<char*>(view.data) + zeros * view.strides[dim] * element_bytes(view.dtype);
  }
  return {sizeof(DlopTensor), view};
}

// The whole huge pages before `end`.
std::span<char> pages_before(const DLTensor& tensor, const void* end) {
  auto* first = static_cast<char*>(tensor.data);
  first += kHugePage - reinterpret_cast<uintptr_t>(first) % kHugePage;
  const int64_t pages = (static_cast<const char*>(end) - first) / kHugePage - 1;
  return {first, static_cast<size_t>(std::max<int64_t>(pages, 0) * kHugePage)};
}

}  // namespace

std::optional<Stretch> stretch_between(const Case& test, const Case& longer, int64_t more) {
  if (longer.inputs.size() != test.inputs.size() || longer.outputs.size() != test.outputs.size()) return {};
  Stretch stretch;
  for (size_t at = 0; at < test.outputs.size() + test.inputs.size(); ++at) {
    int& dim = stretch.dims.emplace_back(-1);
    const Dims* shape = shape_of(test, at);
    const Dims* other = shape_of(longer, at);
    if (shape == nullptr) continue;
    const TensorSpec& spec = spec_of(test, at);
    if (spec.format != DLOP_FORMAT_DENSE || spec.has(DLOP_PARAM_DATA_DEPENDENT)) return {};
    if (other == nullptr || other->size() != shape->size()) return {};
    for (int i = 0; i < std::ssize(*shape); ++i) {
      if ((*other)[i] == (*shape)[i]) continue;
      if (dim >= 0 || (*other)[i] != (*shape)[i] + more || (*shape)[i] == 0) return {};
      dim = i;
    }
    if (dim < 0) continue;
    if (stretch.length != 0 && stretch.length != (*shape)[dim]) return {};
    stretch.length = (*shape)[dim];
    stretch.width = std::max(stretch.width, product(*shape) / stretch.length);
    stretch.is_outermost &= dim == 0;
    if (at < test.outputs.size()) continue;
    const Range& range = test.ranges[at - test.outputs.size()];
    if (!range.holds(0) || range.sorted || range.distinct) return {};
  }
  return stretch.width > 0 ? std::optional(stretch) : std::nullopt;
}

std::optional<Tensors> run_at_end(const Case& test, const Stretch& stretch, int64_t zeros, int64_t reach,
                                  double seconds) {
  const size_t outputs = test.outputs.size();
  Call call = test.call;
  for (size_t i = 0; i < call.inputs.size(); ++i) {
    if (const int dim = stretch.dims[outputs + i]; dim >= 0) call.inputs[i]->dims[dim] += zeros;
  }
  if (!test.checked->takes(call)) return {};
  const CallFacts facts = test.checked->facts_of(call);

  GuardedTensors tensors(nullptr, Edge::Start, 0, Extent::Vast);
  Watch watched{{}, std::clock() + static_cast<std::clock_t>(seconds * CLOCKS_PER_SEC)};
  std::vector<const DlopTensor*> placed(stretch.dims.size());
  View view;
  for (size_t at = 0; at < placed.size(); ++at) {
    const bool is_input = at >= outputs;
    const auto& shape = is_input ? call.inputs[at - outputs] : facts.outputs[at];
    const TensorSpec& spec = spec_of(test, at);
    if (!shape || spec.has(DLOP_PARAM_VIEWS)) continue;
    const int dim = stretch.dims[at];
    if (dim >= 0 && shape->dims[dim] != stretch.length + zeros) return {};
    placed[at] = &tensors.add_output(spec.name, shape->dtype, shape->dims, {.spec = &spec});
    const DLTensor& whole = placed[at]->dl;
    const DLTensor end = end_of(whole, dim, zeros, view).dl;
    if (is_input) {
      // Indices into the dimension keep pointing at the same values.
      Tensor values = *test.inputs[at - outputs];
      const double more = facts.ranges[at - outputs].high - test.ranges[at - outputs].high;
      if (!is_inexact(values.dtype) && more > 0 && more != static_cast<double>(zeros)) return {};
      for (int64_t i = 0; i < values.size() && !is_inexact(values.dtype) && more > 0; ++i)
        values.set(i, values.get(i) + more);
      tensors.write(values, end);
    }
    // Huge pages save a million faults. Where the end lies in many pieces, writing each would take one.
    const bool written = !is_input || spec.has(DLOP_PARAM_MUT);
    const std::span<char> before = pages_before(whole, end.data);
    const bool in_one_piece = is_dense(end);
    if (!written) madvise(whole.data, byte_count(whole), MADV_HUGEPAGE);
    if (!written || !in_one_piece || before.empty()) continue;
    madvise(before.data(), before.size(), MADV_HUGEPAGE);
    watched.lost.push_back(before);
  }

  ServiceScope services(tensors, 0, 1);
  const double share = static_cast<double>(stretch.length) / static_cast<double>(stretch.length + zeros);
  std::atomic_flag has_skipped;
  services.last_items = [&](int64_t count, int64_t grain) {
    const double items =
        static_cast<double>(reach) * 2 * (share * static_cast<double>(count) + static_cast<double>(grain));
    if (items >= static_cast<double>(count)) return count;
    if (!has_skipped.test_and_set()) tell(kSkips);
    return static_cast<int64_t>(items);
  };
  {
    const Ticking ticking(watched);
    run_placed(test, {placed.begin() + outputs, placed.end()}, {placed.begin(), placed.begin() + outputs});
  }
  Tensors results(placed.size());
  for (size_t at = 0; at < placed.size(); ++at) {
    const TensorSpec& spec = spec_of(test, at);
    if (placed[at] != nullptr && (at < outputs || spec.has(DLOP_PARAM_MUT)))
      results[at] = tensors.read(spec.name, end_of(placed[at]->dl, stretch.dims[at], zeros, view));
  }
  return results;
}

}  // namespace dlop::impl::check

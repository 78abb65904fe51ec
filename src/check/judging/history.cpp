// What a call leaves in static variables, such as a table that is keyed by too little, stays for as long as
// the process does. So each order of calls gets a new process, forked from one that has run none.
#include <sys/mman.h>
#include <unistd.h>

#include <set>

#include "base/error.h"
#include "check/base/channel.h"
#include "check/base/text.h"
#include "check/base/worker.h"
#include "check/calls/generator.h"
#include "check/judging/probes.h"

namespace dlop::impl::check {
namespace {

// Each differs from `call` in one thing that a key could lack: its values, an attribute, a size or a dtype.
std::vector<Call> like_calls(const CheckedOp& source, const Call& call, uint64_t seed) {
  constexpr size_t kMost = 12;
  const Signature& signature = source.signature();
  std::vector<Call> calls{call};
  const auto add = [&](const Call& other) {
    const bool is_new =
        calls.size() < kMost && spell(signature, other) != spell(signature, call) && source.takes(other);
    if (is_new) calls.push_back(other);
    return is_new;
  };
  const auto for_each_shape = [&](auto change) {
    Call other = call;
    for (auto& input : other.inputs) {
      if (input && input->values.empty()) change(*input);
    }
    return other;
  };
  Random random(seed, 9);
  for (int i = 0; i < std::ssize(call.attrs); ++i) {
    const AttrSpec& spec = signature.attrs[i];
    if (!call.attrs[i].strings.empty() && spec.choices.empty()) continue;
    Call other = call;
    for (int attempt = 0; attempt < 12 && !add(other); ++attempt)
      other.attrs[i] = choose_attr(signature, i, false, random);
  }
  std::set<int64_t> sizes;
  for_each_shape([&](Shape& shape) { sizes.insert(shape.dims.begin(), shape.dims.end()); });
  for (const int64_t size : sizes)
    add(for_each_shape([&](Shape& shape) { std::ranges::replace(shape.dims, size, 2 * size); }));
  if (sizes.size() > 1) {
    const int64_t a = *sizes.begin();
    const int64_t b = *sizes.rbegin();
    add(for_each_shape([&](Shape& shape) {
      for (int64_t& size : shape.dims) size = size == a ? b : size == b ? a : size;
    }));
  }
  if (!signature.type_variables.empty()) {
    const auto& allowed = signature.type_variables[0].allowed;
    const auto is_allowed = [&](DLDataType dtype) { return std::ranges::count(allowed, dtype) > 0; };
    for (const DLDataType dtype : {kBf16, kF16, kF32}) {
      if (add(for_each_shape([&](Shape& shape) {
            if (is_float(shape.dtype) && is_allowed(shape.dtype)) shape.dtype = dtype;
          })))
        break;
    }
  }
  return calls;
}

// Whether the job ended well. Its other faults are for the other probes to find.
bool succeeds(const std::function<void()>& job, double timeout) {
  const std::optional<Finding> fault = run_in_worker(job, timeout).finding;
  if (fault && fault->kind == Kind::StaleState) throw Finding(*fault);
  return !fault;
}

}  // namespace

void probe_history(CaseMaker& maker, const Call& call, uint64_t seed, double timeout) {
  constexpr int64_t kMostElements = 1 << 20;
  if (std::ranges::any_of(call.inputs,
                          [](auto& input) { return input && product(input->dims) > kMostElements; }))
    return tell(kLeftOut, "new processes for so large a call");
  const int file = memfd_create("results", MFD_CLOEXEC);
  if (file < 0) fail(DLOP_FAILED, "cannot make a file in memory");
  const std::unique_ptr<const int, void (*)(const int*)> closer(&file, [](const int* own) { close(*own); });
  const Channel channel(file);
  const auto run_first = [&] {
    const std::optional<Case> made = maker.make(call, seed, Extreme{});
    if (!made) found(Kind::Failure, maker.refusal());
    channel.send(run(*made));
  };
  if (!succeeds(run_first, timeout)) return;
  for (const Call& earlier : like_calls(maker.source(), call, seed)) {
    const auto run_second = [&] {
      const std::optional<Case> before = maker.make(earlier, seed + 1, Extreme{});
      if (!before) return;
      run(*before);
      const Circumstance after(
          text("in a process whose first call was {}", spell(maker.source().signature(), earlier)),
          Kind::StaleState);
      const std::optional<Case> made = maker.make(call, seed, Extreme{});
      if (!made) return;
      Tensors got = run(*made);
      const Tolerance tolerance = rounding(made->inputs, got);
      lseek(file, 0, SEEK_SET);
      const Tensors expected = channel.receive_tensors();
      for (auto& result : got) {
        if (result && result->format != DLOP_FORMAT_DENSE) result.reset();
      }
      if (const auto differs = difference(got, expected, tolerance))
        found(Kind::StaleState, text("{} as in a new process", *differs));
    };
    succeeds(run_second, timeout);
  }
}

}  // namespace dlop::impl::check

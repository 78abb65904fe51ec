// `dlop bench`: times bound calls on made-up inputs. It runs in this process, since a child has one thread.
#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <map>
#include <utility>

#include "base/error.h"
#include "check/base/text.h"
#include "check/calls/generator.h"
#include "check/loading.h"
#include "check/running/bandwidth.h"
#include "check/running/case_maker.h"
#include "check/running/reference.h"
#include "check/running/runner.h"

namespace dlop::impl::check {
namespace {

// A size that nobody gives is doubled until the tensors outgrow the caches, or a call gets slow.
constexpr int64_t kEnoughBytes = 16 << 20;
constexpr double kSlowCall = 0.005;
constexpr double kLeastBatch = 0.002;  // seconds between two looks at the clock
constexpr double kBudget = 0.25;

struct Measurement {
  std::string call;
  double seconds = 0;
  int64_t bytes = 0;
  std::optional<Answer> reference;
};

int64_t bytes_of(const DlopTensor* tensor) {
  if (tensor == nullptr) return 0;
  if (tensor->format == DLOP_FORMAT_DENSE) return byte_count(tensor->dl);
  return byte_count(*tensor->values) + byte_count(*tensor->indices) +
         (tensor->indptr ? byte_count(*tensor->indptr) : 0);
}

class Timer {
 public:
  Timer(const host::Context& context, const Case& test)
      : test_(test),
        device_(device_in_use()),
        call_(context, test.checked->op, AttrList(test.signature(), test.call.attrs).get()),
        tensors_(device_, Edge::Start, 0),
        arguments_(test, {}, tensors_) {
    arguments_.raw.allocate = allocate;
    arguments_.raw.allocate_context = this;
    if (device_ != nullptr) {
      arguments_.raw.stream = device_->stream();
      tensors_.upload();
    }
    seconds_each(1);
  }

  double seconds_each(int64_t calls) {
    const auto start = std::chrono::steady_clock::now();
    for (int64_t i = 0; i < calls; ++i) call_.run(arguments_.raw);
    if (const auto fault = device_ != nullptr ? device_->finish() : std::nullopt)
      fail(DLOP_FAILED, "{}", *fault);
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() /
           static_cast<double>(calls);
  }

  double median_seconds() {
    int64_t calls = 1;
    while (seconds_each(calls) * static_cast<double>(calls) < kLeastBatch) calls *= 2;
    std::vector<double> times;
    double spent = 0;
    while (spent < kBudget || times.size() < 3)
      spent += times.emplace_back(seconds_each(calls)) * static_cast<double>(calls);
    std::ranges::sort(times);
    return times[times.size() / 2];
  }

  // Each tensor counts once, and a mut one twice. A view moves nothing.
  int64_t bytes() {
    const Signature& signature = test_.signature();
    int64_t total = 0;
    for (int i = 0; i < std::ssize(arguments_.inputs); ++i) {
      const bool viewed = std::ranges::any_of(signature.outputs, [&](auto& output) {
        return output.has(DLOP_PARAM_VIEWS) && test_.input_at(output.alias) == i;
      });
      total += bytes_of(arguments_.inputs[i]) *
               (spec_at(signature.inputs, i, arguments_.inputs.size()).has(DLOP_PARAM_MUT) ? 2
                : viewed                                                                   ? 0
                                                                                           : 1);
    }
    const DlopResult& result = call_.result();
    for (int i = 0; i < result.num_outputs; ++i) {
      if (!spec_at(signature.outputs, i, result.num_outputs).has(DLOP_PARAM_VIEWS))
        total += bytes_of(result.outputs[i]);
    }
    return total;
  }

 private:
  // As a caching allocator: the same memory each time, while it is large enough.
  static DlopStatus allocate(void* self, int32_t output, DlopPart part, DLTensor* tensor) try {
    auto& timer = *static_cast<Timer*>(self);
    auto& [memory, bytes] = timer.kept_[{output, part}];
    if (byte_count(*tensor) > bytes) {
      timer.tensors_.allocate("an output", part, *tensor);
      memory = tensor->data;
      bytes = byte_count(*tensor);
    }
    tensor->data = memory;
    return DLOP_OK;
  } catch (const std::exception&) {
    return DLOP_OUT_OF_MEMORY;
  }

  const Case& test_;
  Device* device_;
  host::BoundCall call_;
  GuardedTensors tensors_;
  Arguments arguments_;
  std::map<std::pair<int32_t, DlopPart>, std::pair<void*, int64_t>> kept_;
};

// Two threads that share a core wait milliseconds for each other, however small the call.
bool is_slow_on_one_thread(const Case& test) {
  host::Context context;
  context.set(DLOP_SETTING_THREADS, 1);
  return Timer(context, test).seconds_each(1) >= kSlowCall;
}

Measurement measure(const Options& options, const host::Context& context, const Op& op) {
  CaseMaker maker(op, ValueStyle::Smooth);
  const CheckedOp& source = maker.source();
  const bool by_sample = !options.call && maker.has_only_samples();
  CallGenerator generator(
      source, by_sample ? source.samples[0] : parse_call(source.signature(), options.call.value_or("")));
  std::optional<Case> chosen;
  std::string last;
  for (int64_t size = 4; size <= kEnoughBytes; size *= 2) {
    const auto assignment = generator.generate({CallStyle::Sizes::All, size, 0, 1, 0, true}, options.seed);
    if (!assignment) break;
    const Call call = *generator.call_of(*assignment);
    // The sizes may all be given, or a clause may have pushed them ahead.
    if (std::string spelt = spell(source.signature(), call); std::exchange(last, spelt) == spelt) continue;
    int64_t elements = 0;
    for (const auto& input : call.inputs) elements += input ? product(input->dims) : 0;
    if (chosen && elements > 4 * kEnoughBytes) break;
    std::optional<Case> made = maker.make(call, options.seed);
    if (!made) break;
    chosen = std::move(made);
    Timer timer(context, *chosen);
    if (timer.bytes() >= kEnoughBytes || elements >= kEnoughBytes / 4) break;
    if (timer.seconds_each(1) >= kSlowCall && is_slow_on_one_thread(*chosen)) break;
  }
  if (!chosen)
    refuse("no valid call could be made: {}",
           maker.refusal().empty() ? generator.refusal() : maker.refusal());
  Timer timer(context, *chosen);
  Measurement made{spell(chosen->signature(), chosen->call), timer.median_seconds(), timer.bytes()};
  if (has_reference(op.name)) made.reference = time_reference(*chosen);
  return made;
}

std::string as_time(double seconds) {
  if (seconds < 1e-6) return text("{:.1f} ns", seconds * 1e9);
  return seconds < 1e-3 ? text("{:.2f} us", seconds * 1e6) : text("{:.2f} ms", seconds * 1e3);
}

}  // namespace

bool bench_plugin(const Options& options) {
  // What the plugin prints goes to stderr, and so stays out of the report.
  const int report = dup(STDOUT_FILENO);
  dup2(STDERR_FILENO, STDOUT_FILENO);
  const auto print = [&](const std::string& line) {
    if (dprintf(report, "%s\n", line.c_str()) < 0) fail(DLOP_FAILED, "cannot write the report");
  };
  const DlopLibrary& library = load_plugin(options);
  const std::string device = options.device.value_or("cpu");
  if (device != "cpu") use_device(&open_device(device));
  host::Context context;
  context.set(DLOP_SETTING_THREADS, options.threads);

  const std::vector<const Op*> forms = forms_of(library);
  const std::vector<int> chosen = chosen_forms(options, library);
  double bandwidth = 0;
  size_t width = 0;
  for (const int index : chosen) width = std::max(width, label_of(*forms[index]).size());
  std::vector<std::string> entries;
  bool all_timed = true;
  for (const int index : chosen) {
    const Op& op = *forms[index];
    const std::string label = label_of(op);
    std::string line;
    std::string entry;
    const auto failed = [&](std::string_view why) {
      line = text("not timed: {}", why);
      entry = text(R"("error": {})", json_string(why));
      all_timed = false;
    };
    try {
      const auto [call, seconds, bytes, reference] = measure(options, context, op);
      if (bandwidth == 0) bandwidth = measure_bandwidth(device_in_use(), options.threads);
      const double rate = static_cast<double>(bytes) / seconds;
      if (reference && !reference->failure.empty()) refuse("its reference {}", reference->failure);
      const std::string ratio =
          reference ? text("{:.3g}x the reference's speed  ", reference->seconds / seconds) : "";
      line = text("{:>10}  {:>7.2f} GB/s  {:>3.0f}% of {:.1f}  {}{}", as_time(seconds), rate / 1e9,
                  100 * rate / bandwidth, bandwidth / 1e9, ratio, call);
      entry = text(R"("call": {}, "seconds": {}, "bytes": {}, "bytes_per_second": {})", json_string(call),
                   seconds, bytes, rate);
      entry +=
          text(R"(, "memory_bytes_per_second": {}, "share_of_bandwidth": {})", bandwidth, rate / bandwidth);
      entry += reference ? text(R"(, "reference_seconds": {}, "speedup": {})", reference->seconds,
                                reference->seconds / seconds)
                         : R"(, "reference_seconds": null, "speedup": null)";
    } catch (const std::runtime_error& error) {
      failed(error.what());
    } catch (const Finding& finding) {
      failed(finding.message);
    }
    entries.push_back(
        text(R"(  {{"name": {}, "form": {}, {}}})", json_string(op.name), json_string(label), entry));
    if (!options.json) print(printable(text("{:<{}}  {}", label, width, line)));
  }
  if (options.json) print(text("[\n{}\n]", join(entries, ",\n")));
  return all_timed;
}

}  // namespace dlop::impl::check

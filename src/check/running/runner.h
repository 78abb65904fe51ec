// Runs a case in guarded memory, and turns what goes wrong into findings.
#pragma once

#include <dlop/host.hpp>

#include "check/calls/case.h"
#include "check/running/services.h"

namespace dlop::impl::check {

// How a run on a device meets its stream.
enum class Timing {
  Settled,   // all streams are idle before and after
  Held,      // its inputs are still on their way
  Captured,  // in a graph, before its inputs and its random key are there
};

// All that should make no difference to a result.
struct Setup {
  Edge edge = Edge::End;
  uint8_t output_fill = 0xff;
  uint8_t workspace_fill = 0xff;
  int threads = 1;
  Turns turns = Turns::Together;
  int pause_after = 0;          // see Turns
  std::vector<Layout> layouts;  // of the inputs and then the outputs; empty for dense
  Extent extent = Extent::Usual;
  uint64_t reused = 0;  // a bit for each output that gets its input's buffer
  uint64_t unwanted = 0;
  uint64_t identity = 0;  // if not 0, input i is vouched for as identity + i
  uint64_t version = 0;
  bool prefer_cpu = false;  // run there if the op can, even if a device is in use
  Timing timing = Timing::Settled;
};

// Makes runs use `device`, or the CPU if it is null.
void use_device(Device* device);
Device* device_in_use();

// Throws a finding if this thread's arithmetic has left its default mode, which would change every later
// result in the process.
void check_float_mode();

// Whether any arithmetic of the last run overflowed or underflowed, on the thread that made it.
bool left_the_range();

// A case's tensors in guarded memory, as the host takes them.
class Arguments {
 public:
  Arguments(const Case& test, const Setup& setup, GuardedTensors& tensors);
  Arguments(const Arguments&) = delete;
  Arguments& operator=(const Arguments&) = delete;

  std::vector<const DlopTensor*> inputs;
  std::vector<const DlopTensor*> outputs;
  DlopRandomKey key;
  DlopArguments raw;
};

// One bound call, so its state lasts from run to run.
class Runner {
 public:
  // The outputs, and then an entry for each input: its new value if it is mut. Throws a Refusal or a Finding.
  Tensors run(const Case& test, const Setup& setup = {});
  // The gradient of each input that is a float, unless its param has a bit in `unwanted`. `results` and
  // `gradients` are as a wiring counts them.
  Tensors run_backward(const Case& forward, const Tensors& results, const Tensors& gradients,
                       uint64_t unwanted = 0);

 private:
  void bind(const Case& test);

  std::optional<host::BoundCall> call_;
};

// Runs a call whose tensors are already placed, and throws as Runner::run does.
void run_placed(const Case& test, const std::vector<const DlopTensor*>& inputs,
                const std::vector<const DlopTensor*>& outputs);

// With no state from any earlier run.
Tensors run(const Case& test, const Setup& setup = {});

}  // namespace dlop::impl::check

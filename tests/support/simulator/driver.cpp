// What a framework or a plugin would ask of a driver. Tests call these through ctypes.
#include <cstring>
#include <string_view>
#include <utility>

#include "libraries.h"
#include "machine.h"

using simulated::Graph, simulated::machine, simulated::Stream;

#pragma GCC visibility push(default)
extern "C" {

int simulated_context() { return machine().context(); }
void simulated_set_context(int device) { machine().set_context(device); }
int simulated_take_contexts_used() { return machine().contexts_used.exchange(0); }

Stream* simulated_new_stream(int device) { return new Stream{device}; }
void simulated_expect_stream(int device, Stream* stream) { machine().expect(device, stream); }
void simulated_synchronize(Stream* stream) { machine().drain(machine().stream(stream)); }

// As a caching allocator's: the memory is there at once, and goes in the order of a stream.
void* simulated_allocate(int device, size_t bytes) {
  void* memory = machine().reserve(device, bytes);
  machine().begin_life(memory);
  return memory;
}
void simulated_release(void* memory, Stream* stream) {
  Stream& owner = machine().stream(stream);
  if (owner.capture == nullptr) machine().push(owner, [=] { machine().end_life(memory); });
}

void simulated_upload(void* to, const char* from, size_t bytes, Stream* stream) {
  machine().push(machine().stream(stream),
                 [to, held = std::string(from, bytes)] { held.copy(static_cast<char*>(to), held.size()); });
}
void simulated_download(void* to, const void* from, size_t bytes, Stream* stream) {
  machine().push(machine().stream(stream), [=] { std::memcpy(to, from, bytes); });
  simulated_synchronize(stream);
}

// A plugin's kernel launch.
void simulated_launch(void* stream, const simulated::Task* task) { machine().queue(stream, *task); }

// What a faulty host might do, so that tests can show each detector at work.
void* simulated_take_workspace(size_t bytes, void* stream) { return machine().allocate(bytes, stream); }
void simulated_wait(void* stream) { machine().wait(stream); }
void simulated_touch(char* memory, void* stream) {
  machine().queue(stream, [=] { *memory = 1; });
}

void simulated_begin_capture(Stream* stream) {
  ++machine().captures;
  stream->capture = new Graph;
}
Graph* simulated_end_capture(Stream* stream) {
  --machine().captures;
  return std::exchange(stream->capture, nullptr);
}
void simulated_replay(const Graph* graph, Stream* stream) {
  for (const simulated::Task& task : *graph) machine().push(*stream, task);
}

void simulated_forbid_waits(bool forbidden) { machine().forbid_waits(forbidden); }
void simulated_set_old(bool old) { simulated::is_old = old; }

const char* simulated_take_faults() {
  static std::string faults;
  if (machine().workspace_held != 0) machine().report("workspace was never released");
  if (machine().open_traces != 0) machine().report("a trace's range was never closed");
  machine().workspace_held = machine().open_traces = 0;
  return (faults = machine().take_faults()).c_str();
}

const char* simulated_take_traces() {
  static std::string names;
  names.clear();
  for (const std::string& name : std::exchange(machine().traces, {})) names += name + "\n";
  return names.c_str();
}

int64_t simulated_count(const char* what) {
  const std::string_view name = what;
  if (name == "plans") return simulated::plans_made;
  if (name == "fused") return simulated::activations_fused;
  if (name == "probes") return simulated::products_aside;
  return machine().workspace_taken;
}
}
#pragma GCC visibility pop

// Runs a scenario again and again, with each of its allocations failing in turn.
#pragma once

#include <dlop/host.hpp>
#include <functional>

// Makes a call while memory is short, and expects it to succeed or to say that memory ran out. After a
// failure, it either makes the call again with enough memory, or returns false: the scenario then just ends.
using Attempt = std::function<bool(const std::function<DlopError*()>& call)>;

// What a scenario that succeeds may leave behind. A library stays loaded, and takes as many blocks each time.
enum class Keeps { Nothing, Library };

// The scenario makes all its objects anew, calls `attempt` once, and checks the result. It gets contexts with
// and without an allocator.
void fail_each_allocation(const std::function<void(const dlop::host::Context&, const Attempt&)>& scenario,
                          Keeps keeps = Keeps::Nothing);

// Sets `tensor->data` to memory that lasts until the scenario ends, unless this allocation is to fail.
DlopStatus allocate_scarce(DLTensor* tensor);

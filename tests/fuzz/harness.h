// What the fuzz targets share. They link libdlop's objects, so that a library can be made from a function and
// freed again, and otherwise use host.h.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <source_location>
#include <string>

#include "choices.h"
#include "registry/library.h"

// One trial, which each target defines.
void fuzz(std::span<const uint8_t> input);

void expect(bool holds, std::source_location place = std::source_location::current());

// The message, or nothing for a success. It frees the error, and expects it to be one that the host means.
std::optional<std::string> refusal(DlopError* error);

// Null if it is refused.
std::unique_ptr<dlop::impl::Library> load_entry(const std::function<DlopStatus(DlopRegistrar*)>& entry);

// Ops whose kernel holds the host to what lib_api.h promises, reads its inputs and writes its outputs. An op
// gets the one named NAME_backward as its backward, and NAME_tangent as its tangent op.
class ProbeLibrary {
 public:
  ProbeLibrary(const std::vector<std::string>& signatures, uint32_t flags);

  // Empty if the library was refused.
  std::span<const DlopOp* const> ops() const;

  // While this is set, tensors claim memory that is not there: no kernel touches it, and none is staged.
  static inline bool dry = false;

 private:
  std::vector<const DlopOp*> forms_;
  std::unique_ptr<dlop::impl::Library> library_;
};

using Call = std::unique_ptr<DlopBoundCall, decltype(&dlop_bound_call_free)>;

// On one thread, with an allocator that gives no large block.
DlopContext* small_context();
// Null if the chosen attributes are refused.
Call bind(const DlopOp& op, Choices& choices);

// Outputs, each exactly as large as it must be, and none large.
class Outputs {
 public:
  void serve(DlopArguments& arguments);

 private:
  std::vector<std::vector<char>> buffers_;
};

// Nothing if that passes `most`.
std::optional<int64_t> count_up_to(const DLTensor& tensor, int64_t most);
// The address of an element, counted in row-major order.
char* address_of(const DLTensor& tensor, int64_t index);

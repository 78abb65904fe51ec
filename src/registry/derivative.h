// An op's backward or its tangent op, wired to it by the names of its params.
#pragma once

#include <dlop/host.h>

#include <vector>

#include "registry/signature.h"

namespace dlop::impl {

// The lists that DlopOp describes.
struct Wires {
  std::vector<DlopWire> inputs;
  std::vector<int32_t> outputs;
};

enum class Mode : uint8_t { Backward, Tangent };

// Refuses a `derivative` whose names do not fit `forward`.
Wires wire_by_name(const Signature& forward, const Signature& derivative, Mode mode);

}  // namespace dlop::impl

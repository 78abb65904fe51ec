// What the host knows of an op without running it, as the plain data that _native.pyi spells out.
#pragma once

#include "errors.h"

namespace dlop::python {

template <typename Item, typename Convert>
nb::list list_of(const Item* items, int count, Convert convert) {
  nb::list result;
  for (int i = 0; i < count; ++i) result.append(convert(items[i]));
  return result;
}

const char* role_name(DlopWireRole role);

nb::dict describe(const DlopLibrary& library);

// One entry for each form of the op.
nb::list describe(const DlopOp& op);

// A capsule that holds a DlopStage, for the PyTorch bridge.
nb::capsule stage(const DlopOp& op, const nb::dict& attributes);

}  // namespace dlop::python

#pragma once

#include "onnxruntime/schema.h"

namespace dlop::bridge::ort {

using MayInplace = decltype(OrtCustomOp::GetMayInplace);

// The callback that tells which outputs of a node may take the buffer of an input that is dead, or null.
MayInplace reuse_hints(const Schema& schema);

}  // namespace dlop::bridge::ort

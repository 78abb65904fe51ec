// Which dtypes a call takes and gives. Lists are by position, and `bits` is 0 for an absent tensor.
#pragma once

#include <span>

#include "registry/signature.h"

namespace dlop::rules {

// Replaces each input's dtype with the one that it gets under autocast to `lower`.
//
// Inputs that share a dtype get the first of these that the op takes: that of a `mut` input among them;
// `lower`; the narrowest that holds them all; f32. One that would round an input down is passed over, unless
// the signature's `autocast` clause allows it. Only f16, bf16 and f32 are ever cast.
void autocast(const impl::Signature& signature, DLDataType lower, std::span<DLDataType> inputs);

// `bits` is 0 if only the inference callback could tell, or an absent input.
DLDataType output_dtype(const impl::Signature& signature, const impl::TensorSpec& output,
                        const DlopAttr* attrs, std::span<const DLDataType> inputs);

}  // namespace dlop::rules

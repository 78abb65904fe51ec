#pragma once

#include "registry/signature_lexer.h"

namespace dlop::impl {

// Reads one expression into `signature.exprs`, with its names unresolved, and returns its index.
int parse_expression(Lexer& lexer, Signature& signature);

}  // namespace dlop::impl

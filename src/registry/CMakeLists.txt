add_library(dlop_registry STATIC
  attr_roles.cpp
  attr_value.cpp
  bindings.cpp
  derivative.cpp
  derived_ops.cpp
  dim_table.cpp
  elementwise.cpp
  expression_parser.cpp
  fusion.cpp
  generated.cpp
  inference.cpp
  input_matcher.cpp
  library.cpp
  op.cpp
  plugin_file.cpp
  registry.cpp
  signature.cpp
  signature_claims.cpp
  signature_lexer.cpp
  signature_parser.cpp
  signature_resolver.cpp)
target_link_libraries(dlop_registry PUBLIC dlop_expr)

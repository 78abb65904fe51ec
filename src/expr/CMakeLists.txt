add_library(dlop_expr STATIC
  body.cpp cpp_source.cpp cuda_rows.cpp cuda_source.cpp derivative.cpp elementwise.cpp graph.cpp opcodes.cpp
  schedule.cpp shifts.cpp sizes.cpp tile.cpp)
target_link_libraries(dlop_expr PUBLIC dlop_base)
target_link_libraries(dlop PRIVATE dlop_expr)

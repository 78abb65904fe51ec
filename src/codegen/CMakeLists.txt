add_library(dlop_codegen STATIC cuda_source.cpp graph.cpp)
target_link_libraries(dlop_codegen PUBLIC dlop_base)
target_link_libraries(dlop PRIVATE dlop_codegen)

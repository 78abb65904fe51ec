find_package(dnnl 3 REQUIRED CONFIG)
get_target_property(dnnl_includes DNNL::dnnl INTERFACE_INCLUDE_DIRECTORIES)

# dlop::onednn: the copy of oneDNN that lies beside the modules, so that no prefix is needed at run time.
set(private_dnnl ${DLOP_PACKAGE_DIR}/lib/dlop/libdnnl.so.3)
add_executable(dlop_copy_libdnnl copy_libdnnl.cpp)
add_custom_command(
  OUTPUT ${private_dnnl}
  COMMAND dlop_copy_libdnnl $<TARGET_FILE:DNNL::dnnl> ${private_dnnl}
  DEPENDS dlop_copy_libdnnl $<TARGET_FILE:DNNL::dnnl>
  VERBATIM)
add_custom_target(dlop_private_dnnl DEPENDS ${private_dnnl})
add_library(dlop::onednn SHARED IMPORTED GLOBAL)
add_dependencies(dlop::onednn dlop_private_dnnl)
set_target_properties(dlop::onednn PROPERTIES
  IMPORTED_LOCATION ${private_dnnl}
  INTERFACE_INCLUDE_DIRECTORIES "${dnnl_includes}")

dlop_add_module(onednn
  activation.cpp elements.cpp matrices.cpp module.cpp paths.cpp primitive.cpp
  conv/describe.cpp conv/forward.cpp conv/gradients.cpp conv/patches.cpp conv/pieces.cpp conv/plan.cpp
  gemm/matmul.cpp gemm/packed.cpp gemm/packing.cpp gemm/plan.cpp gemm/stream_kernels.cpp gemm/streamed.cpp
  gemm/tile.cpp gemm/tiny.cpp gemm/workers.cpp)
target_compile_options(dlop_onednn PRIVATE ${vector_options} -ffp-contract=fast)
if(CMAKE_CXX_FLAGS MATCHES -fsanitize)
  # Instrumenting these unrolled kernels, for three instruction sets, takes too long.
  set_source_files_properties(activation.cpp elements.cpp matrices.cpp gemm/stream_kernels.cpp gemm/tile.cpp
    PROPERTIES COMPILE_OPTIONS -fno-sanitize=all)
endif()
target_link_libraries(dlop_onednn PRIVATE dlop::onednn)
target_link_options(dlop_onednn PRIVATE -fopenmp)
if(NOT CMAKE_CXX_FLAGS MATCHES -fsanitize=thread)
  add_dependencies(dlop dlop_onednn)
endif()

find_package(dnnl 3 REQUIRED CONFIG)
get_target_property(dnnl_includes DNNL::dnnl INTERFACE_INCLUDE_DIRECTORIES)

# dlop::onednn: the copy of oneDNN that lies beside the modules, so that no prefix is needed at run time.
set(private_dnnl ${DLOP_PACKAGE_DIR}/lib/dlop/libdnnl.so.3)
file(MAKE_DIRECTORY ${DLOP_PACKAGE_DIR}/lib/dlop)
if(EXISTS ${dnnl_DIR}/../../../conda-meta)
  # conda-forge's oneDNN needs a newer libstdc++ than most systems have.
  find_package(LIEF 0.17 CONFIG QUIET COMPONENTS SHARED)
  if(NOT LIEF_FOUND)
    message(FATAL_ERROR "The oneDNN in '${dnnl_DIR}' is conda's, so the build needs liblief 0.17 too. "
      "Install environment.yml in that prefix again.")
  endif()
  add_executable(dlop_copy_libdnnl copy_libdnnl.cpp)
  target_compile_options(dlop_copy_libdnnl PRIVATE -O0)
  target_link_libraries(dlop_copy_libdnnl PRIVATE LIEF::LIEF)
  # It runs on the C++ runtime of LIEF's prefix, which may be newer than the compiler's.
  target_link_options(dlop_copy_libdnnl PRIVATE LINKER:--allow-shlib-undefined)
  set(copier dlop_copy_libdnnl)
  set(copy ${copier})
else()
  set(copy ${CMAKE_COMMAND} -E copy)
endif()
add_custom_command(
  OUTPUT ${private_dnnl}
  COMMAND ${copy} $<TARGET_FILE:DNNL::dnnl> ${private_dnnl}
  DEPENDS ${copier} $<TARGET_FILE:DNNL::dnnl>
  VERBATIM)
add_custom_target(dlop_private_dnnl DEPENDS ${private_dnnl})
add_library(dlop::onednn SHARED IMPORTED GLOBAL)
add_dependencies(dlop::onednn dlop_private_dnnl)
set_target_properties(dlop::onednn PROPERTIES
  IMPORTED_LOCATION ${private_dnnl}
  INTERFACE_INCLUDE_DIRECTORIES "${dnnl_includes}")

dlop_add_module(onednn
  activation.cpp elements.cpp matrices.cpp module.cpp paths.cpp primitive.cpp substitutes.cpp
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

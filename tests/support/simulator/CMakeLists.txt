# A simulated asynchronous device, for tests alone. It needs no CUDA Toolkit: the CUDA back end, with
# its kernels, is compiled as C++ over the headers in stand_ins/.
add_custom_target(test_device)

set(shared backend.cpp conv.cpp copy.cu cublaslt.cpp cudnn.cpp elements.cu gemm.cpp graph_keys.cpp indices.cu
  nan_probe.cpp sum.cu)
list(TRANSFORM shared PREPEND ${PROJECT_SOURCE_DIR}/src/backend/cuda/)
set_source_files_properties(${shared} PROPERTIES LANGUAGE CXX)

dlop_add_module(backend_ext_dev GROUP test_device cublaslt.cpp cudnn.cpp driver.cpp machine.cpp runtime.cpp
  ${shared})
target_include_directories(dlop_backend_ext_dev BEFORE PRIVATE stand_ins .)
target_compile_options(dlop_backend_ext_dev PRIVATE -O1 -fno-strict-aliasing -UFMT_HEADER_ONLY)

if(TARGET dlop_xla)
  set(bridges ${PROJECT_SOURCE_DIR}/bridges)
  add_library(dlop_xla_ext_dev OBJECT xla.cpp ${bridges}/xla/services.cpp ${bridges}/xla/site.cpp)
  target_include_directories(dlop_xla_ext_dev PRIVATE ${bridges})
  target_include_directories(dlop_xla_ext_dev SYSTEM PRIVATE ${DLOP_XLA_INCLUDE_DIR})
  target_link_libraries(dlop_xla_ext_dev PUBLIC dlop::dlop fmt::fmt-header-only)
  target_compile_options(dlop_xla_ext_dev PRIVATE -O0)
  target_link_libraries(dlop_backend_ext_dev PRIVATE dlop_xla_ext_dev)
  set_property(TARGET dlop_backend_ext_dev APPEND PROPERTY INSTALL_RPATH $ORIGIN/..)
endif()

dlop_add_module(elementwise_ext_dev GROUP test_device
  elementwise.cpp ${PROJECT_SOURCE_DIR}/src/backend/nvrtc/invocation.cpp
  ${PROJECT_SOURCE_DIR}/src/backend/nvrtc/row_invocation.cpp)
target_link_libraries(dlop_elementwise_ext_dev PRIVATE dlop_expr)

set(ops_kernels columns.cu elements.cu norm.cu quantize.cu)
list(TRANSFORM ops_kernels PREPEND ${PROJECT_SOURCE_DIR}/ops/cuda/)
set_source_files_properties(${ops_kernels} PROPERTIES LANGUAGE CXX)
dlop_add_ops_module(12 test_device ${ops_kernels})
target_include_directories(dlop_ops_device12 BEFORE PRIVATE stand_ins)
# A misaligned pack traps, as it would on a GPU.
target_compile_options(dlop_ops_device12 PRIVATE
  -O1 -fno-strict-aliasing -fsanitize=alignment -fsanitize-undefined-trap-on-error)

dlop_add_module(check_ext_dev GROUP test_device check_device.cpp)

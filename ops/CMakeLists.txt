# The standard ops: an ordinary plugin, lib/dlop/ops.so.
dlop_add_plugin(dlop_ops
  cpu/columns.cpp
  cpu/elements.cpp
  cpu/norm.cpp
  cpu/quantize.cpp
  elementwise.cpp
  kernels.cpp
  library.cpp
  linear.cpp
  linear_fp8.cpp
  norm.cpp
  views.cpp)
target_include_directories(dlop_ops PRIVATE .)
target_link_libraries(dlop_ops PRIVATE ${CMAKE_DL_LIBS})
set_target_properties(dlop_ops PROPERTIES OUTPUT_NAME ops LIBRARY_OUTPUT_DIRECTORY ${DLOP_PACKAGE_DIR}/lib/dlop)
add_dependencies(runtime dlop_ops)

# dlop_add_ops_module(DEVICE_TYPE GROUP SOURCE...) builds the plugin's kernels for a DLDeviceType, with GROUP.
function(dlop_add_ops_module device_type group)
  set(name dlop_ops_device${device_type})
  add_library(${name} MODULE ${ARGN})
  target_include_directories(${name} PRIVATE ${CMAKE_CURRENT_FUNCTION_LIST_DIR})
  target_link_libraries(${name} PRIVATE dlop::headers ${CMAKE_DL_LIBS})
  target_link_options(${name} PRIVATE LINKER:--no-undefined LINKER:--exclude-libs,ALL)
  set_target_properties(${name} PROPERTIES
    PREFIX ""
    OUTPUT_NAME ops_device${device_type}
    LIBRARY_OUTPUT_DIRECTORY ${DLOP_PACKAGE_DIR}/lib/dlop)
  add_dependencies(${group} ${name})
endfunction()

if(DLOP_HAS_CUDA)
  dlop_add_ops_module(2 cuda cuda/columns.cu cuda/elements.cu cuda/norm.cu cuda/quantize.cu)
  target_link_libraries(dlop_ops_device2 PRIVATE CUDA::cudart_static)
endif()

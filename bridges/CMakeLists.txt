# The native halves of the framework bridges. One whose framework's headers are absent is not built.
add_custom_target(bridges)

# dlop_add_bridge(NAME SOURCE...) adds the target dlop_NAME: lib/libdlop_NAME.so, which links no framework.
function(dlop_add_bridge name)
  add_library(dlop_${name} MODULE ${ARGN})
  target_include_directories(dlop_${name} PRIVATE ${PROJECT_SOURCE_DIR}/bridges ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(dlop_${name} PRIVATE dlop::dlop fmt::fmt-header-only)
  target_compile_options(dlop_${name} PRIVATE -fno-plt)
  # A framework keeps pointers into a bridge after it has closed its own handle.
  target_link_options(dlop_${name} PRIVATE LINKER:--no-undefined LINKER:-z,nodelete)
  set_target_properties(dlop_${name} PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY ${DLOP_PACKAGE_DIR}/lib
    BUILD_WITH_INSTALL_RPATH ON
    INSTALL_RPATH $ORIGIN)
  add_dependencies(bridges dlop_${name})
endfunction()

if(DLOP_PYTHON)
  add_subdirectory(torch)
endif()
add_subdirectory(onnxruntime)
add_subdirectory(xla)

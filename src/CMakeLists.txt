add_library(dlop_base STATIC
  base/dtype.cpp base/error.cpp base/failure.cpp base/layout.cpp base/nvidia_driver.cpp base/shared_library.cpp)
target_include_directories(dlop_base PUBLIC .)
target_link_libraries(dlop_base PUBLIC dlop::headers fmt::fmt-header-only ${CMAKE_DL_LIBS} Threads::Threads)

add_library(dlop SHARED)
add_library(dlop::dlop ALIAS dlop)
target_link_libraries(dlop PUBLIC dlop::headers PRIVATE dlop_base)
target_compile_definitions(dlop PRIVATE DLOP_VERSION="${PROJECT_VERSION}")
target_link_options(dlop PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/capi/exports.map)
set_target_properties(dlop PROPERTIES SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY ${DLOP_PACKAGE_DIR}/lib)
add_dependencies(runtime dlop)

target_sources(dlop PRIVATE
  capi/calls.cpp
  capi/contexts.cpp
  capi/errors.cpp
  capi/libraries.cpp
  capi/pipelines.cpp
  host/arguments.cpp
  host/attributes.cpp
  host/backward.cpp
  host/bodies.cpp
  host/bound_call.cpp
  host/call_layout.cpp
  host/context.cpp
  host/device.cpp
  host/elementwise.cpp
  host/execution.cpp
  host/kept_copies.cpp
  host/nested_calls.cpp
  host/outputs.cpp
  host/overlaps.cpp
  host/resource.cpp
  host/shortcut.cpp
  host/spare_memory.cpp
  host/sparse.cpp
  host/workspace.cpp
)
add_subdirectory(backend/cpu)
if(DLOP_HAS_CUDA)
  add_subdirectory(backend/cuda)
  add_subdirectory(backend/nvrtc)
endif()
add_subdirectory(host/helpers)
add_subdirectory(expr)
add_subdirectory(registry)
add_subdirectory(rules)
add_subdirectory(fuser)
add_subdirectory(check)

# abidiff reads the exported functions' types from their debug information.
if(DLOP_DEVELOPER AND CMAKE_BUILD_TYPE STREQUAL Release)
  file(GLOB exporting capi/*.cpp)
  set_source_files_properties(${exporting} PROPERTIES COMPILE_OPTIONS "-g;-fdebug-prefix-map=${PROJECT_SOURCE_DIR}=.")
endif()

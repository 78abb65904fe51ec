find_package(Python COMPONENTS Interpreter QUIET)
if(Python_FOUND)
  execute_process(COMMAND ${Python_EXECUTABLE} -c "import jaxlib; print(jaxlib.__path__[0])"
    OUTPUT_VARIABLE jaxlib OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()
find_path(DLOP_XLA_INCLUDE_DIR xla/ffi/api/c_api.h HINTS ${jaxlib}/include)
if(NOT DLOP_XLA_INCLUDE_DIR)
  message(STATUS "jaxlib's headers were not found, so the JAX bridge is not built")
  return()
endif()

dlop_add_bridge(xla handlers.cpp services.cpp site.cpp site_cache.cpp small_copies.cpp)
target_include_directories(dlop_xla SYSTEM PRIVATE ${DLOP_XLA_INCLUDE_DIR})
set_target_properties(dlop_xla PROPERTIES INTERPROCEDURAL_OPTIMIZATION ON)

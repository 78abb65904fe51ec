# dlop_add_plugin(NAME SOURCE... [NO_CHECK] [CHECK_OPTIONS OPTION...])
#
# Adds the target NAME, which builds NAME.so from C, C++ or CUDA sources.
# The plugin exports dlop_plugin_entry alone, links nothing of dlop's, and has no undefined symbols.
# Its .cu sources are built in if the project has enabled the CUDA language, and otherwise left out.
# A Debug build checks the indices of typed views.
# The test dlop_check.NAME runs `dlop check` on it, with the options given and those in DLOP_CHECK_OPTIONS.
function(dlop_add_plugin name)
  cmake_parse_arguments(PARSE_ARGV 1 arg NO_CHECK "" CHECK_OPTIONS)
  set(sources ${arg_UNPARSED_ARGUMENTS})
  if(NOT sources)
    message(FATAL_ERROR "dlop_add_plugin(${name}) needs at least one source file")
  endif()
  set(exports ${CMAKE_CURRENT_BINARY_DIR}/dlop_plugin.map)
  file(CONFIGURE OUTPUT ${exports} CONTENT "{ global: dlop_plugin_entry; local: *; };\n")

  set(host_sources ${sources})
  list(FILTER host_sources EXCLUDE REGEX "\\.cu$")
  if(host_sources STREQUAL sources)
    add_library(${name} MODULE ${sources})
  elseif(CMAKE_CUDA_COMPILER_LOADED)
    add_library(${name} MODULE ${sources})
    target_compile_definitions(${name} PRIVATE DLOP_WITH_CUDA)
    target_compile_features(${name} PRIVATE cuda_std_17)
    target_compile_options(${name} PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--extended-lambda>)
    set_target_properties(${name} PROPERTIES CUDA_RUNTIME_LIBRARY Static)
  elseif(host_sources)
    message(STATUS "${name}: leaving out its .cu sources, since the CUDA language is not enabled")
    add_library(${name} MODULE ${host_sources})
  else()
    message(FATAL_ERROR "dlop_add_plugin(${name}) has only .cu sources, so it needs enable_language(CUDA)")
  endif()
  target_link_libraries(${name} PRIVATE dlop::headers m)
  if(CMAKE_CXX_COMPILER_LOADED)
    target_compile_features(${name} PRIVATE cxx_std_17)
  endif()
  # They change no result, and let plain loops and `#pragma omp simd` become vector code.
  target_compile_options(${name} PRIVATE
    "$<$<COMPILE_LANGUAGE:C,CXX>:-fno-math-errno;-fno-trapping-math;-fopenmp-simd>")
  # Line tables let the checker say where a kernel crashes. A project's own -g stands, and dlop's ops need none.
  if(NOT PROJECT_NAME STREQUAL "dlop" AND NOT " ${CMAKE_C_FLAGS} ${CMAKE_CXX_FLAGS}" MATCHES " -g")
    target_compile_options(${name} BEFORE PRIVATE
      "$<$<AND:$<COMPILE_LANGUAGE:C,CXX>,$<CONFIG:Release,MinSizeRel,>>:-g1>")
  endif()
  target_compile_definitions(${name} PRIVATE $<$<CONFIG:Debug>:DLOP_DEBUG>)
  # -Xlinker, unlike -Wl, does not split a path at its commas.
  target_link_options(${name} PRIVATE "SHELL:-Xlinker \"--version-script=${exports}\"" LINKER:--no-undefined)
  set_target_properties(${name} PROPERTIES
    PREFIX ""
    C_VISIBILITY_PRESET hidden
    CXX_VISIBILITY_PRESET hidden
    CUDA_VISIBILITY_PRESET hidden
    VISIBILITY_INLINES_HIDDEN ON)

  # A sanitizer's runtime must be loaded before the checker starts, so it takes a checker from the same build.
  if(TARGET dlop::check AND NOT arg_NO_CHECK
     AND (TARGET dlop_check OR NOT "${CMAKE_C_FLAGS} ${CMAKE_CXX_FLAGS}" MATCHES -fsanitize=))
    add_test(NAME dlop_check.${name}
      COMMAND dlop::check $<TARGET_FILE:${name}> ${DLOP_CHECK_OPTIONS} ${arg_CHECK_OPTIONS})
  endif()
endfunction()

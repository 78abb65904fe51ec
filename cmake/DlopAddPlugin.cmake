# dlop_add_plugin(NAME SOURCE...) adds the target NAME, which builds NAME.so from C, C++ or CUDA sources.
# The plugin exports dlop_plugin_entry alone, links nothing of dlop's, and has no undefined symbols.
function(dlop_add_plugin name)
  if(NOT ARGN)
    message(FATAL_ERROR "dlop_add_plugin(${name}) needs at least one source file")
  endif()
  set(exports ${CMAKE_CURRENT_BINARY_DIR}/dlop_plugin.map)
  file(CONFIGURE OUTPUT ${exports} CONTENT "{ global: dlop_plugin_entry; local: *; };\n")

  add_library(${name} MODULE ${ARGN})
  target_link_libraries(${name} PRIVATE dlop::headers m)
  if(CMAKE_CXX_COMPILER_LOADED)
    target_compile_features(${name} PRIVATE cxx_std_17)
  endif()
  if(CMAKE_CUDA_COMPILER_LOADED)
    target_compile_features(${name} PRIVATE cuda_std_17)
  endif()
  # -Xlinker, unlike -Wl, does not split a path at its commas.
  target_link_options(${name} PRIVATE "SHELL:-Xlinker \"--version-script=${exports}\"" LINKER:--no-undefined)
  set_target_properties(${name} PROPERTIES
    PREFIX ""
    C_VISIBILITY_PRESET hidden
    CXX_VISIBILITY_PRESET hidden
    CUDA_VISIBILITY_PRESET hidden
    VISIBILITY_INLINES_HIDDEN ON)
endfunction()

# All that a program needs at run time: libdlop, its modules, and the Python extension.
add_custom_target(runtime)

# dlop_add_module(NAME [GROUP TARGET] SOURCE...) adds the target dlop_NAME: lib/dlop/NAME.so, which libdlop
# opens on demand. It is built with TARGET, or else with `runtime`.
function(dlop_add_module name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" GROUP "")
  if(NOT arg_GROUP)
    set(arg_GROUP runtime)
  endif()
  add_library(dlop_${name} MODULE ${arg_UNPARSED_ARGUMENTS})
  target_link_libraries(dlop_${name} PRIVATE dlop_base)
  target_link_options(dlop_${name} PRIVATE LINKER:--no-undefined LINKER:--exclude-libs,ALL)
  set_target_properties(dlop_${name} PROPERTIES
    PREFIX ""
    OUTPUT_NAME ${name}
    LIBRARY_OUTPUT_DIRECTORY ${DLOP_PACKAGE_DIR}/lib/dlop
    BUILD_WITH_INSTALL_RPATH ON
    INSTALL_RPATH $ORIGIN)
  add_dependencies(${arg_GROUP} dlop_${name})
endfunction()

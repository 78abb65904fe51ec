find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

# It needs neither PyTorch's headers nor its libraries: shim.cpp finds what it calls at run time.
nanobind_add_module(dlop_torch STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS NB_DOMAIN dlop
  attributes.cpp
  autograd.cpp
  call.cpp
  constants.cpp
  internals.cpp
  module.cpp
  operand.cpp
  pipeline.cpp
  services.cpp
  shim.cpp
  step.cpp
  ${PROJECT_SOURCE_DIR}/python/native/torch_private.cpp)
set_target_properties(dlop_torch PROPERTIES INTERPROCEDURAL_OPTIMIZATION_RELEASE ${DLOP_HAS_LTO})
target_include_directories(dlop_torch PRIVATE ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/python)
target_link_libraries(dlop_torch PRIVATE dlop::dlop ${CMAKE_DL_LIBS})
target_compile_options(dlop_torch PRIVATE -fno-plt)
set_target_properties(dlop_torch PROPERTIES
  OUTPUT_NAME _torch_bridge
  LIBRARY_OUTPUT_DIRECTORY ${DLOP_PACKAGE_DIR}
  BUILD_WITH_INSTALL_RPATH ON
  INSTALL_RPATH $ORIGIN/lib)
add_dependencies(bridges dlop_torch)

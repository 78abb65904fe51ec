find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module NumPy ${SKBUILD_SABI_COMPONENT})
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

# STABLE_ABI has an effect only where scikit-build-core's `wheel.py-api` asks for it, as in scripts/wheel.
# Link-time optimisation lets a call's path, which crosses most of these files, inline.
nanobind_add_module(dlop_python STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS NB_DOMAIN dlop
  attributes.cpp
  bodies.cpp
  bound_call.cpp
  call.cpp
  describe.cpp
  device_run.cpp
  dlpack_kind.cpp
  errors.cpp
  module.cpp
  numpy_kind.cpp
  op.cpp
  operand.cpp
  outputs.cpp
  rules.cpp
  torch_kind.cpp
  torch_private.cpp
  torch_routing.cpp
  torch_runtime.cpp)
set_target_properties(dlop_python PROPERTIES INTERPROCEDURAL_OPTIMIZATION_RELEASE ${DLOP_HAS_LTO})
target_link_libraries(dlop_python PRIVATE dlop::dlop dlop_rules Python::NumPy ${CMAKE_DL_LIBS})
target_compile_options(dlop_python PRIVATE -fno-plt)
# A RUNPATH would hide the interpreter's own RPATH, by which conda's Python finds the libstdc++ that its packages need.
target_link_options(dlop_python PRIVATE LINKER:--disable-new-dtags)
set_target_properties(dlop_python PROPERTIES
  OUTPUT_NAME _native
  LIBRARY_OUTPUT_DIRECTORY ${DLOP_PACKAGE_DIR}
  BUILD_WITH_INSTALL_RPATH ON
  INSTALL_RPATH $ORIGIN/lib)
add_dependencies(runtime dlop_python)

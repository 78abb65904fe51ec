add_library(plugin_tax MODULE EXCLUDE_FROM_ALL native/plugin_tax.cpp)
target_link_libraries(plugin_tax PRIVATE dlop::dlop)
set_target_properties(plugin_tax PROPERTIES PREFIX "")

add_library(onednn_gemm MODULE EXCLUDE_FROM_ALL native/onednn_gemm.cpp)
target_link_libraries(onednn_gemm PRIVATE dlop::onednn)
set_target_properties(onednn_gemm PROPERTIES PREFIX "")

# TVM-FFI comes with the development packages of pyproject.toml, which the demo does without.
execute_process(COMMAND ${Python_EXECUTABLE} -c "import importlib.util as u; print(u.find_spec('tvm_ffi').origin)"
  OUTPUT_VARIABLE tvm_package OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
if(tvm_package)
  cmake_path(REMOVE_FILENAME tvm_package)
  dlop_add_plugin(call_add_dlop native/call_add_dlop.cpp)
  foreach(name call_add_tvm call_loops)
    add_library(${name} MODULE native/${name}.cpp)
    target_include_directories(${name} SYSTEM PRIVATE ${tvm_package}include)
    target_link_libraries(${name} PRIVATE ${tvm_package}lib/libtvm_ffi.so)
  endforeach()
  target_link_libraries(call_loops PRIVATE dlop::dlop ${CMAKE_DL_LIBS})
  add_dependencies(call_loops call_add_dlop call_add_tvm)
  set_target_properties(call_add_dlop call_add_tvm call_loops PROPERTIES PREFIX "" EXCLUDE_FROM_ALL ON)
endif()

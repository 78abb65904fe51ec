add_library(plugin_tax MODULE EXCLUDE_FROM_ALL native/plugin_tax.cpp)
target_link_libraries(plugin_tax PRIVATE dlop::dlop)
set_target_properties(plugin_tax PROPERTIES PREFIX "")

add_library(onednn_gemm MODULE EXCLUDE_FROM_ALL native/onednn_gemm.cpp)
target_link_libraries(onednn_gemm PRIVATE dlop::onednn)
set_target_properties(onednn_gemm PROPERTIES PREFIX "")

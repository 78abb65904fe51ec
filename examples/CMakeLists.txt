add_custom_target(examples)

dlop_add_plugin(basics basics/basics.c)
dlop_add_plugin(gemm_relu gemm_relu/gemm_relu.cpp)
dlop_add_plugin(conv_relu conv_relu/conv_relu.cpp)
dlop_add_plugin(dropout dropout/dropout.cpp dropout/dropout.cu)
dlop_add_plugin(intgemm intgemm/intgemm.cpp)
dlop_add_plugin(relu3 relu3/relu3.cpp)
dlop_add_plugin(sparse sparse/sparse.cpp sparse/gpu.cu)

add_dependencies(examples basics gemm_relu conv_relu dropout intgemm relu3 sparse)

add_executable(embed embed/embed.c)
target_link_libraries(embed PRIVATE dlop::dlop)
add_dependencies(examples embed)

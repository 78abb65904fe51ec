add_custom_target(examples)

dlop_add_plugin(basics basics/basics.c)
dlop_add_plugin(gemm_relu gemm_relu/gemm_relu.cpp)

add_dependencies(examples basics gemm_relu)

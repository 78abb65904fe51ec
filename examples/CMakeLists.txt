add_custom_target(examples)

dlop_add_plugin(adamw adamw/adamw.cpp adamw/adamw.cu)
dlop_add_plugin(attention attention/attention.cpp)
dlop_add_plugin(axpy axpy/axpy.cpp axpy/axpy.cu)
dlop_add_plugin(basics basics/basics.c)
dlop_add_plugin(gemm_relu gemm_relu/gemm_relu.cpp)
dlop_add_plugin(conv_relu conv_relu/conv_relu.cpp)
dlop_add_plugin(dropout dropout/dropout.cpp dropout/dropout.cu)
dlop_add_plugin(fusion fusion/fusion.cpp)
dlop_add_plugin(intgemm intgemm/intgemm.cpp)
dlop_add_plugin(llm llm/llm.cpp llm/loss.cu)
dlop_add_plugin(relu3 relu3/relu3.cpp)
dlop_add_plugin(rms_norm rms_norm/rms_norm.cpp)
dlop_add_plugin(softmax softmax/softmax.cpp)
dlop_add_plugin(sparse sparse/sparse.cpp sparse/gpu.cu)

add_dependencies(examples
  adamw attention axpy basics gemm_relu conv_relu dropout fusion intgemm llm relu3 rms_norm softmax sparse)

add_executable(embed embed/embed.c)
target_link_libraries(embed PRIVATE dlop::dlop)
add_dependencies(examples embed)

find_library(DLOP_ONNXRUNTIME_LIBRARY onnxruntime)
if(TARGET dlop_onnxruntime AND DLOP_ONNXRUNTIME_LIBRARY)
  add_executable(run_model onnxruntime/run_model.cpp)
  target_include_directories(run_model SYSTEM PRIVATE ${DLOP_ONNXRUNTIME_INCLUDE_DIR})
  target_link_libraries(run_model PRIVATE ${DLOP_ONNXRUNTIME_LIBRARY})
  # ONNX Runtime may have been built on a newer C++ runtime, which lies beside it.
  target_link_options(run_model PRIVATE LINKER:--allow-shlib-undefined)
endif()

target_sources(dlop PRIVATE
  activate.cpp conv.cpp copy_and_sum.cpp fused_gemm.cpp gemm.cpp gemm_check.cpp operands.cpp planned.cpp)

add_executable(dlop_check
  bench.cpp
  checker.cpp
  job.cpp
  loading.cpp
  main.cpp
  base/channel.cpp
  base/stack.cpp
  base/tensor.cpp
  base/text.cpp
  base/worker.cpp
  calls/call.cpp
  calls/case.cpp
  calls/checked_op.cpp
  calls/constraints.cpp
  calls/extreme.cpp
  calls/generator.cpp
  calls/schedule.cpp
  calls/shrink.cpp
  calls/sizes.cpp
  calls/values.cpp
  judging/agreement.cpp
  judging/axes.cpp
  judging/body.cpp
  judging/claims.cpp
  judging/compare.cpp
  judging/devices.cpp
  judging/differences.cpp
  judging/dtypes.cpp
  judging/extremes.cpp
  judging/fusions.cpp
  judging/gradients.cpp
  judging/hints.cpp
  judging/history.cpp
  judging/linkage.cpp
  judging/memory.cpp
  judging/references.cpp
  judging/splitting.cpp
  judging/state.cpp
  judging/symmetry.cpp
  judging/tangents.cpp
  judging/vast.cpp
  reporting/progress.cpp
  reporting/report.cpp
  running/bandwidth.cpp
  running/case_maker.cpp
  running/collide.cpp
  running/guarded_memory.cpp
  running/guarded_tensors.cpp
  running/interleave.cpp
  running/reference.cpp
  running/runner.cpp
  running/scratch.cpp
  running/services.cpp
  running/vast_call.cpp
)
add_executable(dlop::check ALIAS dlop_check)
# It reads signatures with the registry's own code, which libdlop does not export, so it links that code too.
target_link_libraries(dlop_check PRIVATE dlop::dlop dlop_rules)
# It spends its time in kernels and in the loops of two files, and only text.cpp needs fmt's definitions.
target_compile_options(dlop_check PRIVATE -O1 -UFMT_HEADER_ONLY)
set_source_files_properties(base/text.cpp running/guarded_memory.cpp PROPERTIES COMPILE_OPTIONS -DFMT_HEADER_ONLY=1)
set_source_files_properties(base/tensor.cpp running/bandwidth.cpp PROPERTIES COMPILE_OPTIONS -O3)
include(ManylinuxPolicies.cmake)
dlop_read_manylinux_policies(policies)
file(CONFIGURE OUTPUT generated/manylinux_policies.inc CONTENT "${policies}")
set_source_files_properties(judging/linkage.cpp PROPERTIES INCLUDE_DIRECTORIES ${CMAKE_CURRENT_BINARY_DIR}/generated)
set_target_properties(dlop_check PROPERTIES
  OUTPUT_NAME dlop-check
  RUNTIME_OUTPUT_DIRECTORY ${DLOP_PACKAGE_DIR}/lib
  BUILD_WITH_INSTALL_RPATH ON
  INSTALL_RPATH $ORIGIN)

if(DLOP_HAS_CUDA)
  dlop_add_module(check_cuda GROUP cuda running/cuda_device.cpp)
  target_link_libraries(dlop_check_cuda PRIVATE CUDA::cudart_static)
endif()

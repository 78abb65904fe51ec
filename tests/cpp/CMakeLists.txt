find_package(GTest REQUIRED)

set(support ${PROJECT_SOURCE_DIR}/tests/support/cpp)
include_directories(${support})

dlop_add_plugin(scripted ${support}/scripted.c NO_CHECK)
target_link_libraries(scripted PRIVATE ${CMAKE_DL_LIBS})

add_executable(host_tests
  ${support}/allocation_counter.cpp
  ${support}/array.cpp
  ${support}/script.cpp
  ${support}/shortage.cpp
  ${support}/stepping.cpp
  backend/test_kept_weights.cpp
  backend/test_parallel_for.cpp
  backend/test_substitutes.cpp
  backend/test_warm_helpers.cpp
  capi/test_fuzzer_finds.cpp
  capi/test_limits.cpp
  capi/test_threads.cpp
  fuser/test_out_of_memory_pipeline.cpp
  fuser/test_pipeline.cpp
  host/test_backward.cpp
  host/test_channels_last.cpp
  host/test_elementwise.cpp
  host/test_layout.cpp
  host/test_lists.cpp
  host/test_memory_growth.cpp
  host/test_memory_order.cpp
  host/test_optional_attributes.cpp
  host/test_out_of_memory.cpp
  host/test_resource.cpp
  host/test_shortage.cpp
  host/test_sparse.cpp
  registry/test_inference.cpp
  registry/test_loading.cpp
  registry/test_signature.cpp
)
target_link_libraries(host_tests PRIVATE dlop::dlop GTest::gtest GTest::gtest_main Threads::Threads ${CMAKE_DL_LIBS})
# GoogleTest may need the newer libstdc++ that lies beside it.
target_link_directories(host_tests PRIVATE $<TARGET_FILE_DIR:GTest::gtest>)
target_compile_definitions(host_tests PRIVATE
  SCRIPTED_PLUGIN="$<TARGET_FILE:scripted>"
  SIGNATURES_MANUAL="${PROJECT_SOURCE_DIR}/docs/signatures.md"
  BASICS_PLUGIN="$<TARGET_FILE:basics>"
  CONV_RELU_PLUGIN="$<TARGET_FILE:conv_relu>"
  GEMM_RELU_PLUGIN="$<TARGET_FILE:gemm_relu>"
  STANDARD_OPS="${DLOP_PACKAGE_DIR}/lib/dlop/ops.so"
  HOST_LIBRARY="$<TARGET_FILE:dlop>")
# Tests spend their time compiling, not running.
target_compile_options(host_tests PRIVATE -O0)
set_target_properties(host_tests PROPERTIES ENABLE_EXPORTS ON)
add_dependencies(host_tests scripted basics conv_relu gemm_relu dlop_ops)

# The same program cut down for ThreadSanitizer, which cannot see into OpenMP or oneDNN.
add_executable(thread_tests EXCLUDE_FROM_ALL ${support}/array.cpp ${support}/script.cpp capi/test_threads.cpp)
foreach(property LINK_LIBRARIES LINK_DIRECTORIES COMPILE_OPTIONS ENABLE_EXPORTS)
  get_target_property(value host_tests ${property})
  set_property(TARGET thread_tests PROPERTY ${property} ${value})
endforeach()
target_compile_definitions(thread_tests PRIVATE
  SCRIPTED_PLUGIN="$<TARGET_FILE:scripted>" BASICS_PLUGIN="$<TARGET_FILE:basics>")
add_dependencies(thread_tests scripted basics)

include(GoogleTest)
gtest_discover_tests(host_tests DISCOVERY_MODE PRE_TEST)

add_executable(path_tests backend/test_paths.cpp ${PROJECT_SOURCE_DIR}/src/backend/cpu/onednn/paths.cpp)
target_link_libraries(path_tests PRIVATE dlop_base GTest::gtest GTest::gtest_main)
target_link_directories(path_tests PRIVATE $<TARGET_FILE_DIR:GTest::gtest>)
target_compile_options(path_tests PRIVATE -O0)
gtest_discover_tests(path_tests DISCOVERY_MODE PRE_TEST)

if(DLOP_HAS_CUDA)
  add_executable(nvrtc_tests backend/test_nvrtc.cpp)
  target_link_libraries(nvrtc_tests PRIVATE dlop_nvrtc GTest::gtest GTest::gtest_main)
  target_link_directories(nvrtc_tests PRIVATE $<TARGET_FILE_DIR:GTest::gtest>)
  set_target_properties(nvrtc_tests PROPERTIES BUILD_RPATH ${nvrtc_dir})
  target_compile_options(nvrtc_tests PRIVATE -O0)
  gtest_discover_tests(nvrtc_tests DISCOVERY_MODE PRE_TEST)
else()
  add_test(NAME Nvrtc.NeedsTheCudaToolkit COMMAND false)
  set_tests_properties(Nvrtc.NeedsTheCudaToolkit PROPERTIES SKIP_RETURN_CODE 1)
endif()

add_test(NAME Embed.RunsWithItsOwnServices COMMAND embed $<TARGET_FILE:gemm_relu>)
set_tests_properties(Embed.RunsWithItsOwnServices PROPERTIES PASS_REGULAR_EXPRESSION
  "y = ..5, 0., .11, 0..\ngrad_b = ..4, 0., .6, 0..\nown GEMM: 2 calls; own allocator: 1 taken, 1 released")

# All that CTest runs.
add_custom_target(native_tests)
add_dependencies(native_tests host_tests path_tests fuzzers examples dlop_check)
if(DLOP_HAS_CUDA)
  add_dependencies(native_tests nvrtc_tests)
endif()

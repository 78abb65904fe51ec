# A project that knows dlop only as it is installed. The tests copy it, with two examples, out of the checkout.
cmake_minimum_required(VERSION 3.18)
project(consumer LANGUAGES C)
enable_testing()

find_package(dlop 0.1 REQUIRED)
dlop_add_plugin(basics basics.c)
add_executable(host host.c)
target_link_libraries(host PRIVATE dlop::dlop)

# Last, so that all of the above works in a project that has only C.
enable_language(CXX)
dlop_add_plugin(gemm_relu gemm_relu.cpp NO_CHECK)

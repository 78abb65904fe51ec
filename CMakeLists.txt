cmake_minimum_required(VERSION 3.25)

file(STRINGS pyproject.toml version_line REGEX "^version = ")
string(REGEX MATCH "[0-9.]+" version "${version_line}")
project(dlop VERSION ${version} LANGUAGES C CXX)

# scikit-build-core sets SKBUILD to 2, which option() would take for OFF.
if(SKBUILD)
  set(SKBUILD ON)
endif()
option(DLOP_PYTHON "Build the Python extension" "${SKBUILD}")
option(DLOP_DEVELOPER "Add the examples, tests and benchmarks, and make warnings errors" OFF)
option(DLOP_TEST_DEVICE "Add the simulated device, which DLOP_DEVELOPER does too" OFF)
option(DLOP_FUZZ "Build only the fuzz targets, with Clang, over a host that has no modules" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()

set(CMAKE_C_STANDARD 99)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>")
# Clang warns of each `omp simd` loop that it leaves scalar, which is right either way.
add_compile_options($<$<COMPILE_LANG_AND_ID:CXX,Clang>:-Wno-pass-failed>)
if(DLOP_DEVELOPER)
  add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:-Werror>")
  if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_GREATER_EQUAL 13)
    # It takes an op that was found by a temporary name to be a part of that name.
    add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-Wno-dangling-reference>)
  endif()
endif()

include(cmake/Dependencies.cmake)

# Some builds of Clang come without the linker's plugin for link-time optimisation.
include(CheckIPOSupported)
check_ipo_supported(RESULT DLOP_HAS_LTO LANGUAGES CXX)

# The build tree is laid out as the Python package is installed: lib/, lib/dlop/ and include/.
set(DLOP_PACKAGE_DIR ${PROJECT_BINARY_DIR}/python/dlop)
include(cmake/Cuda.cmake)
include(cmake/Headers.cmake)
include(cmake/Modules.cmake)
include(cmake/DlopAddPlugin.cmake)

if(DLOP_DEVELOPER)
  enable_testing()
  set(DLOP_CHECK_OPTIONS --quick)  # the tests marked `full` give the same plugins the usual check
endif()
add_subdirectory(src)
if(DLOP_FUZZ)
  add_subdirectory(tests/fuzz)
  return()
endif()
add_subdirectory(ops)
if(DLOP_PYTHON)
  add_subdirectory(python/native)
endif()
add_subdirectory(bridges)
include(cmake/Install.cmake)

if(DLOP_DEVELOPER)
  add_subdirectory(examples)
  add_subdirectory(tests/cpp)
  add_subdirectory(tests/fuzz)
  add_subdirectory(benchmarks)
endif()
if(DLOP_DEVELOPER OR DLOP_TEST_DEVICE)
  add_subdirectory(tests/support/simulator)
endif()

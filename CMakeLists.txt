cmake_minimum_required(VERSION 3.25)

file(STRINGS pyproject.toml version_line REGEX "^version = ")
string(REGEX MATCH "[0-9.]+" version "${version_line}")
project(dlop VERSION ${version} LANGUAGES C CXX)

option(DLOP_PYTHON "Build the Python extension" "${SKBUILD}")
option(DLOP_DEVELOPER "Add the examples, tests and benchmarks, and make warnings errors" OFF)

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
if(DLOP_DEVELOPER)
  add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:-Werror>")
endif()

find_package(dlpack REQUIRED)
find_package(fmt REQUIRED)
find_package(Threads REQUIRED)

# The build tree is laid out as the Python package is installed: lib/, lib/dlop/ and include/.
set(DLOP_PACKAGE_DIR ${PROJECT_BINARY_DIR}/python/dlop)
include(cmake/Headers.cmake)
include(cmake/Modules.cmake)
include(cmake/DlopAddPlugin.cmake)

add_subdirectory(src)
if(DLOP_PYTHON)
  add_subdirectory(python/native)
endif()
add_subdirectory(bridges)

if(DLOP_DEVELOPER)
  enable_testing()
  add_subdirectory(examples)
  add_subdirectory(tests/cpp)
  add_subdirectory(benchmarks)
endif()

# Sets DLOP_HAS_CUDA, and enables the language, where nvcc and cuDNN are found.
set(DLOP_CUDA AUTO CACHE STRING "Build the CUDA back end: ON, OFF, or AUTO for where nvcc and cuDNN are found")
set(DLOP_HAS_CUDA OFF)
add_custom_target(cuda)

# Looks in the Toolkit and the system, and then in NVIDIA's wheel, which has no libcudnn.so. An isolated build by
# pip keeps the environment's packages off sys.path, so their folder is named too.
function(dlop_find_cudnn)
  find_package(Python COMPONENTS Interpreter QUIET)
  if(Python_FOUND)
    execute_process(COMMAND ${Python_EXECUTABLE} -c
      "import sys, sysconfig; print(*filter(None, sys.path), sysconfig.get_path('purelib'), sep=';', end='')"
      OUTPUT_VARIABLE wheels)
    list(TRANSFORM wheels APPEND /nvidia/cudnn)
  endif()
  find_path(CUDNN_INCLUDE_DIR cudnn.h HINTS ${CUDAToolkit_INCLUDE_DIRS} PATHS ${wheels} PATH_SUFFIXES include)
  find_library(CUDNN_LIBRARY NAMES cudnn libcudnn.so.9 NAMES_PER_DIR
    HINTS ${CUDNN_INCLUDE_DIR}/.. ${cublas_dir} PATH_SUFFIXES lib)
endfunction()

# The target calls `file` through src/backend/cuda/imports.h. `package` is its name on PyPI.
function(dlop_import target file package)
  target_sources(${target} PRIVATE ${PROJECT_SOURCE_DIR}/src/backend/cuda/imports.cpp)
  target_compile_definitions(${target} PRIVATE DLOP_IMPORTED_FILE="${file}" DLOP_IMPORTED_PACKAGE="${package}")
endfunction()

if(DLOP_CUDA)
  find_package(CUDAToolkit 13 QUIET)
  get_filename_component(cublas_dir "${CUDA_cublasLt_LIBRARY}" DIRECTORY)
  get_filename_component(nvrtc_dir "${CUDA_nvrtc_LIBRARY}" DIRECTORY)
  if(CUDAToolkit_FOUND)
    dlop_find_cudnn()
  endif()
  if(CUDAToolkit_FOUND AND CUDAToolkit_NVCC_EXECUTABLE AND CUDNN_INCLUDE_DIR AND CUDNN_LIBRARY)
    set(DLOP_HAS_CUDA ON)
  elseif(NOT DLOP_CUDA STREQUAL AUTO)
    message(FATAL_ERROR "DLOP_CUDA needs the CUDA Toolkit 13 or later, and cuDNN 9 from the system or from the "
      "wheel nvidia-cudnn-cu13. Found: nvcc '${CUDAToolkit_NVCC_EXECUTABLE}' of version '${CUDAToolkit_VERSION}', "
      "cudnn.h in '${CUDNN_INCLUDE_DIR}', and the library '${CUDNN_LIBRARY}'")
  endif()
endif()
message(STATUS "CUDA back end: ${DLOP_HAS_CUDA}")

if(DLOP_HAS_CUDA)
  set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE} CACHE FILEPATH "")
  set(CMAKE_CUDA_STANDARD 20)
  set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    set(CMAKE_CUDA_ARCHITECTURES OFF)
  endif()
  enable_language(CUDA)
  # nvcc's host compiler may be older than the one that links, whose C++ runtime must be found first.
  list(FILTER CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES EXCLUDE REGEX "/lib/gcc/")
  if(CMAKE_VERSION VERSION_LESS 3.25.2) # Debian 12's does not know that nvcc has C++20
    set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
    set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
  endif()
  if(NOT CMAKE_CUDA_ARCHITECTURES)
    # One PTX, assembled twice, takes half the time of two. Newer GPUs compile that PTX as they load it.
    add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:-arch=compute_80;-code=sm_80,sm_90,compute_80>")
  endif()
endif()

# Finds the native libraries. The prefixes that scripts/env fills come after those that the user names.
option(DLOP_FETCH "Install missing libraries from conda-forge, which needs a Python with py-rattler and PyYAML"
  "${SKBUILD}")
set(native_prefix ${PROJECT_SOURCE_DIR}/build/native)
set(bridges_prefix ${PROJECT_SOURCE_DIR}/build/bridges)
list(APPEND CMAKE_PREFIX_PATH ${native_prefix} ${bridges_prefix})

# dlop_fetch(ENVIRONMENT PREFIX [HEADER REGEX]...) installs an environment.yml, unless each header is found and
# matches. It reads headers because find_package cannot be undone, and DLPack's package misstates its version.
function(dlop_fetch environment prefix)
  while(ARGN)
    list(POP_FRONT ARGN header regex)
    unset(path)
    unset(match)
    find_file(path ${header} PATH_SUFFIXES onnxruntime onnxruntime/core/session NO_CACHE)
    if(path)
      file(STRINGS ${path} match REGEX "${regex}")
    endif()
    if(NOT match)
      message(STATUS "No suitable ${header} was found, so ${environment} is installed in ${prefix}")
      find_package(Python REQUIRED COMPONENTS Interpreter)
      execute_process(COMMAND ${Python_EXECUTABLE} scripts/install_native.py ${environment} ${prefix}
        WORKING_DIRECTORY ${PROJECT_SOURCE_DIR} COMMAND_ERROR_IS_FATAL ANY)
      set(CMAKE_PREFIX_PATH ${prefix} ${CMAKE_PREFIX_PATH} PARENT_SCOPE)
      return()
    endif()
  endwhile()
endfunction()

if(DLOP_FETCH)
  # Only conda-forge's oneDNN needs LIEF.
  if(EXISTS ${native_prefix}/conda-meta)
    set(lief LIEF/version.h "define LIEF_VERSION")
  endif()
  dlop_fetch(environment.yml ${native_prefix} ${lief}
    dlpack/dlpack.h "DLPackExchangeAPI"
    fmt/base.h "define FMT_VERSION"
    oneapi/dnnl/dnnl_version.h "define DNNL_VERSION_MINOR (1[1-9]|[2-9][0-9])"
    oneapi/dnnl/dnnl_config.h "define DNNL_CPU_RUNTIME DNNL_RUNTIME_OMP")
  dlop_fetch(bridges/environment.yml ${bridges_prefix} onnxruntime_c_api.h "define ORT_API_VERSION (2[4-9]|[3-9][0-9])")
endif()

find_package(dlpack REQUIRED)
find_package(fmt REQUIRED)
find_package(Threads REQUIRED)

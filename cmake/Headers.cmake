# dlop::headers: the public headers and DLPack's, which is all that a plugin needs.

get_target_property(dlpack_dirs dlpack::dlpack INTERFACE_INCLUDE_DIRECTORIES)
find_path(DLOP_DLPACK_DIR dlpack.h HINTS ${dlpack_dirs} PATH_SUFFIXES dlpack REQUIRED NO_DEFAULT_PATH)

file(MAKE_DIRECTORY ${DLOP_PACKAGE_DIR}/include)
file(CREATE_LINK ${DLOP_DLPACK_DIR} ${DLOP_PACKAGE_DIR}/include/dlpack SYMBOLIC)
foreach(entry lib_api.h dlop)
  file(CREATE_LINK ${PROJECT_SOURCE_DIR}/include/${entry} ${DLOP_PACKAGE_DIR}/include/${entry} SYMBOLIC)
endforeach()

add_library(dlop_headers INTERFACE)
add_library(dlop::headers ALIAS dlop_headers)
target_include_directories(dlop_headers INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(dlop_headers INTERFACE $<BUILD_INTERFACE:dlpack::dlpack>)

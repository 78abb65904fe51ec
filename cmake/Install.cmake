# What `cmake --install` and the wheel hold. Every path in them is relative, so either can be moved.
if(SKBUILD)
  set(CMAKE_INSTALL_LIBDIR lib)
  set(CMAKE_INSTALL_DOCDIR .)
  if(POLICY CMP0177)
    cmake_policy(SET CMP0177 NEW)
  endif()
endif()
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

get_target_property(soversion dlop SOVERSION)
set(soname libdlop.so.${soversion})

# Writes the CMake package and the pkg-config file under `lib`.
function(dlop_write_package lib lib_to_include)
  configure_file(cmake/dlopConfig.cmake.in ${lib}/cmake/dlop/dlopConfig.cmake @ONLY)
  configure_file(cmake/DlopAddPlugin.cmake ${lib}/cmake/dlop/DlopAddPlugin.cmake COPYONLY)
  configure_file(cmake/dlop.pc.in ${lib}/pkgconfig/dlop.pc @ONLY)
  write_basic_package_version_file(${lib}/cmake/dlop/dlopConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
endfunction()

dlop_write_package(${DLOP_PACKAGE_DIR}/lib ../include)
file(RELATIVE_PATH lib_to_include ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
dlop_write_package(${PROJECT_BINARY_DIR}/package ${lib_to_include})
install(DIRECTORY ${PROJECT_BINARY_DIR}/package/ DESTINATION ${CMAKE_INSTALL_LIBDIR})

install(DIRECTORY include/ TYPE INCLUDE)
install(FILES ${DLOP_DLPACK_DIR}/dlpack.h DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/dlpack)

# The tutorials build on these. Their CMakeLists.txt is a part of dlop's own build.
install(DIRECTORY examples TYPE DOC PATTERN CMakeLists.txt EXCLUDE PATTERN __pycache__ EXCLUDE)

# Each binary keeps the place that it has in the build tree. The simulated device is in none of these groups.
foreach(group runtime cuda bridges)
  get_property(targets TARGET ${group} PROPERTY MANUALLY_ADDED_DEPENDENCIES)
  list(REMOVE_ITEM targets dlop dlop_check)
  foreach(target IN LISTS targets)
    get_target_property(folder ${target} LIBRARY_OUTPUT_DIRECTORY)
    if(NOT folder STREQUAL DLOP_PACKAGE_DIR)
      file(RELATIVE_PATH below_lib ${DLOP_PACKAGE_DIR}/lib ${folder})
      install(TARGETS ${target} LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR}/${below_lib})
    elseif(SKBUILD)
      install(TARGETS ${target} LIBRARY DESTINATION .)
    endif()
  endforeach()
endforeach()
install(IMPORTED_RUNTIME_ARTIFACTS dlop::onednn LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR}/dlop)
install(TARGETS dlop_check RUNTIME DESTINATION ${CMAKE_INSTALL_LIBDIR})

if(SKBUILD)
  # A wheel holds no links, so a linker script answers to -ldlop.
  install(TARGETS dlop LIBRARY NAMELINK_SKIP)
  file(CONFIGURE OUTPUT wheel/libdlop.so CONTENT "INPUT(${soname})\n")
  install(FILES ${PROJECT_BINARY_DIR}/wheel/libdlop.so TYPE LIB)
else()
  install(TARGETS dlop LIBRARY)
  file(RELATIVE_PATH bin_to_check ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR}/dlop-check)
  file(CREATE_LINK ${bin_to_check} ${PROJECT_BINARY_DIR}/dlop-check SYMBOLIC)
  install(FILES ${PROJECT_BINARY_DIR}/dlop-check TYPE BIN)
  install(FILES LICENSE TYPE DOC)
endif()

# dlop_install_licence(NAME PATTERN...) installs the notices of a library whose code the install holds.
function(dlop_install_licence name)
  file(GLOB notices LIST_DIRECTORIES false ${ARGN})
  if(notices)
    install(FILES ${notices} DESTINATION ${CMAKE_INSTALL_DOCDIR}/licenses/${name})
  else()
    message(STATUS "${name}'s licence was not found, so add it yourself if you pass this build on")
  endif()
endfunction()

get_target_property(fmt_include fmt::fmt-header-only INTERFACE_INCLUDE_DIRECTORIES)
get_target_property(dnnl_include dlop::onednn INTERFACE_INCLUDE_DIRECTORIES)
dlop_install_licence(dlpack ${DLOP_DLPACK_DIR}/../../share/licenses/dlpack/*)
dlop_install_licence(fmt ${fmt_include}/../share/licenses/fmt/*)
dlop_install_licence(onednn ${dnnl_include}/../share/doc/dnnl/[LT]*)
install(FILES cmake/onednn-changes.txt DESTINATION ${CMAKE_INSTALL_DOCDIR}/licenses/onednn RENAME CHANGES)

# It keeps its name, which PyTorch's copy has too. So the loader takes whichever comes first, and only that one.
set(DLOP_OPENMP_PREFIX "" CACHE PATH "A conda prefix whose libgomp the install holds, so that it needs no system's")
if(DLOP_OPENMP_PREFIX)
  file(REAL_PATH ${DLOP_OPENMP_PREFIX}/lib/libgomp.so.1 libgomp)
  install(PROGRAMS ${libgomp} DESTINATION ${CMAKE_INSTALL_LIBDIR}/dlop RENAME libgomp.so.1)
  # Its package has only the exception to the GPL, and not the GPL's text.
  dlop_install_licence(libgomp ${DLOP_OPENMP_PREFIX}/share/licenses/gcc/RUNTIME*
    ${DLOP_OPENMP_PREFIX}/share/licenses/binutils*/COPYING3)
endif()

if(SKBUILD)
  dlop_install_licence(nanobind ${nanobind_DIR}/../../nanobind-*.dist-info/licenses/*)
endif()

# Lets loops with a choice between floats become vector code. Results are the same.
set(vector_options -O3 -fopenmp-simd -fno-trapping-math -fno-math-errno -Wno-psabi)
if(CMAKE_CXX_FLAGS MATCHES -fsanitize)
  list(REMOVE_ITEM vector_options -O3)
endif()

# The compiler needs no telling where its omp.h is, but clang-tidy does.
if(NOT DLOP_FUZZ)
  find_path(DLOP_OMP_DIR omp.h HINTS ${CMAKE_CXX_IMPLICIT_INCLUDE_DIRECTORIES} NO_DEFAULT_PATH REQUIRED)
  add_compile_options(-idirafter${DLOP_OMP_DIR})
endif()

add_library(dlop_cpu OBJECT
  backend.cpp copy.cpp elementwise.cpp indices.cpp interpreter.cpp row_moves.cpp rows.cpp sum.cpp threads.cpp tiles.cpp)
target_link_libraries(dlop_cpu PRIVATE dlop_base)
target_compile_options(dlop_cpu PRIVATE ${vector_options})
target_link_libraries(dlop PRIVATE dlop_cpu)
if(DLOP_FUZZ)
  return()
endif()

# By name and not by path, so that the compiler's own libgomp is used and no folder is recorded.
dlop_add_module(openmp openmp.cpp)
target_compile_options(dlop_openmp PRIVATE -fopenmp)
target_link_options(dlop_openmp PRIVATE -fopenmp)
add_dependencies(dlop dlop_openmp)

add_subdirectory(onednn)

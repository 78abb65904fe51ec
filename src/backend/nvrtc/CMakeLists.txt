# Only the module needs a driver, so tests link the rest.
add_library(dlop_nvrtc STATIC compiler.cpp disk_cache.cpp)
target_link_libraries(dlop_nvrtc PUBLIC dlop_expr PRIVATE CUDA::toolkit)
dlop_import(dlop_nvrtc libnvrtc.so.${CUDAToolkit_VERSION_MAJOR} nvidia-cuda-nvrtc)

dlop_add_module(elementwise_cuda GROUP cuda invocation.cpp module.cpp row_invocation.cpp)
target_link_libraries(dlop_elementwise_cuda PRIVATE dlop_nvrtc CUDA::cudart_static)

# NVIDIA's wheels, if they are installed beside the package, and then the Toolkit.
set_target_properties(dlop_elementwise_cuda PROPERTIES INSTALL_RPATH
  "$ORIGIN/../../../nvidia/cu${CUDAToolkit_VERSION_MAJOR}/lib;${nvrtc_dir}")

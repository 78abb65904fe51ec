dlop_add_module(backend_cuda GROUP cuda
  backend.cpp conv.cpp copy.cu elements.cu gemm.cpp graph_keys.cpp indices.cu modules.cpp sum.cu)
target_link_libraries(dlop_backend_cuda PRIVATE CUDA::cudart_static)

dlop_add_module(cuda_gemm GROUP cuda cublaslt.cpp nan_probe.cpp)
target_link_libraries(dlop_cuda_gemm PRIVATE CUDA::cudart_static)
dlop_import(dlop_cuda_gemm libcublasLt.so.${CUDAToolkit_VERSION_MAJOR} nvidia-cublas)

dlop_add_module(cuda_conv GROUP cuda cudnn.cpp)
target_include_directories(dlop_cuda_conv SYSTEM PRIVATE ${CUDNN_INCLUDE_DIR})
target_link_libraries(dlop_cuda_conv PRIVATE CUDA::cudart_static)
dlop_import(dlop_cuda_conv libcudnn.so.9 nvidia-cudnn-cu${CUDAToolkit_VERSION_MAJOR})

# A library that the process has loaded already is used as it is. Next come NVIDIA's wheels, if they are
# installed beside the package, and then the Toolkit.
cmake_path(GET CUDNN_LIBRARY PARENT_PATH cudnn_dir)
set(wheels $ORIGIN/../../../nvidia)
set_target_properties(dlop_cuda_gemm dlop_cuda_conv PROPERTIES INSTALL_RPATH
  "${wheels}/cu${CUDAToolkit_VERSION_MAJOR}/lib;${wheels}/cudnn/lib;${cublas_dir};${cudnn_dir}")

# The kernels' files need only fmt's declarations, and nvcc cannot compile its definitions.
target_compile_options(dlop_backend_cuda PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:-UFMT_HEADER_ONLY>)

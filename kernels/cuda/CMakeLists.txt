# Three layers, so that the host tests can link the first to their own versions of the other two.

# The operations: LibTorch calls and kernel arguments.
file(GLOB operation_sources CONFIGURE_DEPENDS *.cpp)
list(FILTER operation_sources EXCLUDE REGEX "/(gpu|cudnn)\\.cpp$")
add_library(upcast_kernels_cuda_operations OBJECT ${operation_sources})
target_link_libraries(upcast_kernels_cuda_operations PUBLIC upcast_common)
target_precompile_headers(upcast_kernels_cuda_operations REUSE_FROM upcast_pch)

# Our kernels. Without fused multiply-adds they round where their source says, on a GPU and on the host alike.
file(GLOB kernel_sources CONFIGURE_DEPENDS *.cu)
add_library(upcast_kernels_cuda_device OBJECT ${kernel_sources})
target_link_libraries(upcast_kernels_cuda_device PRIVATE upcast_common)
target_compile_options(upcast_kernels_cuda_device PRIVATE --fmad=false -Xfatbin=-compress-all
  -Xcompiler=-Wall,-Wextra -Xptxas=--warn-on-spills,--warn-on-local-memory-usage
  "$<$<BOOL:${UPCAST_WERROR}>:--Werror=all-warnings;-Xptxas=--warning-as-error>")
# The bundle holds this code twice. Drivers for CUDA 13 can all read the tighter compression.
if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 13)
  target_compile_options(upcast_kernels_cuda_device PRIVATE --compress-mode=size)
endif()

# The GPU itself.
add_library(upcast_kernels_cuda STATIC gpu.cpp
  $<TARGET_OBJECTS:upcast_kernels_cuda_operations> $<TARGET_OBJECTS:upcast_kernels_cuda_device>)
target_link_libraries(upcast_kernels_cuda PUBLIC upcast_kernels_composed upcast::cudart ${CMAKE_DL_LIBS})

# cuDNN's frontend is slow to compile, so one file includes it. It is also large, and runs only to make plans and to hand
# them their tensors.
add_library(upcast_kernels_cudnn STATIC cudnn.cpp)
target_compile_options(upcast_kernels_cudnn PRIVATE -Os)
target_link_libraries(upcast_kernels_cudnn PUBLIC upcast_common PRIVATE upcast::cudnn)
target_link_libraries(upcast_kernels_cuda PUBLIC upcast_kernels_cudnn)

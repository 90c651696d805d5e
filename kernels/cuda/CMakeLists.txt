upcast_library(kernels_cuda . upcast_kernels_reference upcast::cudart)

upcast_library(kernels_cpu . upcast_kernels_reference hwy::hwy)

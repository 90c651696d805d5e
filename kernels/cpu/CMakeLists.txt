upcast_library(kernels_cpu . upcast_kernels_reference hwy::hwy)
# Only the multiply-adds that are written as such may be fused: decoding and AdamW promise exact bits.
target_compile_options(upcast_kernels_cpu PRIVATE -O3 -ffp-contract=off)
# GCC 12 crashes when a header that was precompiled at -O1 is used at -O3.
set_target_properties(upcast_kernels_cpu PROPERTIES DISABLE_PRECOMPILE_HEADERS ON)

add_executable(fma_peak tools/fma_peak.cpp)
target_link_libraries(fma_peak PRIVATE upcast_kernels_cpu)
target_precompile_headers(fma_peak REUSE_FROM upcast_pch)

upcast_library(kernel_cases cases upcast_kernels_checks)
if(NOT UPCAST_HAS_CUDA)
  set_source_files_properties(cases/cuda_cases.cpp PROPERTIES HEADER_FILE_ONLY ON)
endif()

# Without the CUDA backend, so that it does not wait for nvcc.
upcast_test_program(kernels . upcast_kernel_cases upcast_kernels_cpu GTest::gtest_main)
add_test(NAME kernels COMMAND kernels_test)
set_tests_properties(kernels PROPERTIES TIMEOUT 300)

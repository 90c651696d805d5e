upcast_library(kernel_cases cases upcast_kernels_checks)

upcast_test_program(kernels . upcast_kernel_cases upcast_kernels GTest::gtest_main)
add_test(NAME kernels COMMAND kernels_test)
set_tests_properties(kernels PROPERTIES TIMEOUT 300)

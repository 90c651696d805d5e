if(NOT UPCAST_HAS_CUDA)
  return()
endif()

upcast_test_program(cuda_gpu gpu upcast_kernel_cases upcast_kernels_cuda)
add_test(NAME cuda_kernels_on_a_gpu COMMAND cuda_gpu_test --gtest_brief=1)
set_tests_properties(cuda_kernels_on_a_gpu PROPERTIES TIMEOUT 600 SKIP_RETURN_CODE 77)

# cuDNN chooses no kernel unless it can load a driver's library, and the toolkit's stub of one will do.
upcast_test_program(cudnn cudnn upcast_kernels_cudnn ${CMAKE_DL_LIBS} GTest::gtest_main)
add_test(NAME cudnn_accepts_our_graphs COMMAND cudnn_test --gtest_brief=1)
set_tests_properties(cudnn_accepts_our_graphs PROPERTIES TIMEOUT 300 SKIP_REGULAR_EXPRESSION "SKIPPED")
if(EXISTS "${CUDAToolkit_LIBRARY_DIR}/stubs/libcuda.so")
  set(stubs "${CMAKE_CURRENT_BINARY_DIR}/stubs")
  file(MAKE_DIRECTORY "${stubs}")
  file(CREATE_LINK "${CUDAToolkit_LIBRARY_DIR}/stubs/libcuda.so" "${stubs}/libcuda.so.1" SYMBOLIC)
  set_tests_properties(cudnn_accepts_our_graphs PROPERTIES
    ENVIRONMENT_MODIFICATION "LD_LIBRARY_PATH=path_list_append:${stubs}")
endif()

# The kernels' own source as C++, under sanitizers: an access out of bounds or a misaligned vector stops the test.
set(sanitize -fsanitize=address,alignment,shift,signed-integer-overflow -fno-sanitize-recover=all)
file(GLOB kernel_sources CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/kernels/cuda/*.cu")
set_source_files_properties(${kernel_sources} PROPERTIES LANGUAGE CXX)
add_library(cuda_host_kernels OBJECT ${kernel_sources})
target_link_libraries(cuda_host_kernels PRIVATE upcast_common)
target_include_directories(cuda_host_kernels SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS})
target_compile_options(cuda_host_kernels PRIVATE ${sanitize} -g1 -ffp-contract=off -fno-strict-aliasing
  "SHELL:-include ${CMAKE_CURRENT_SOURCE_DIR}/simulator/simt.h" PUBLIC -Wno-unknown-pragmas)
target_link_options(cuda_host_kernels PUBLIC ${sanitize})

add_library(cuda_simulator OBJECT simulator/pretend_gpu.cpp simulator/ptx.cpp simulator/simt.cpp)
target_sources(cuda_simulator PRIVATE simulator/cudnn.cpp simulator/libtorch_attention.cpp)
target_link_libraries(cuda_simulator PRIVATE upcast_common cuda_host_kernels)
target_precompile_headers(cuda_simulator REUSE_FROM upcast_pch)
set(simulated_gpu upcast_kernels_cuda_operations cuda_host_kernels cuda_simulator)

upcast_test_program(cuda_host host upcast_kernel_cases ${simulated_gpu} GTest::gtest_main)
add_test(NAME cuda_kernels_on_the_host COMMAND cuda_host_test --gtest_brief=1)
set_tests_properties(cuda_kernels_on_the_host PROPERTIES TIMEOUT 900)

upcast_test_program(cuda_transfers transfers ${simulated_gpu} host_backed_device upcast_engine upcast_layer_checks
  GTest::gtest_main)
add_test(NAME transfers_on_the_simulator COMMAND cuda_transfers_test --gtest_brief=1)
set_tests_properties(transfers_on_the_simulator PROPERTIES TIMEOUT 300)

# Run by tests/gpu/test_simulated_gpu.py.
upcast_variant(simulated "program/simulated_device.cpp;program/ledger_file.cpp" ${simulated_gpu} host_backed_device)

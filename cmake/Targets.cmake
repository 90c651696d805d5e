# Compiler settings, and the functions that declare this project's libraries and tests.

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
# Only kernels/ has hot loops, and raises this. Elsewhere -O1 runs as fast and compiles much sooner.
set(CMAKE_CXX_FLAGS_RELEASE "-O1 -DNDEBUG")

set(CMAKE_CXX_COMPILER_LAUNCHER sh "${PROJECT_SOURCE_DIR}/cmake/compile.sh")
set(CMAKE_CUDA_COMPILER_LAUNCHER ${CMAKE_CXX_COMPILER_LAUNCHER})

# What every target shares. A precompiled header is valid only under the flags it was built with, so those
# that change macros belong here. at::parallel_for runs on one thread unless OpenMP is on.
add_library(upcast_common INTERFACE)
target_include_directories(upcast_common INTERFACE "${PROJECT_SOURCE_DIR}")
# Some builds of HDF5, such as conda-forge's, set _FILE_OFFSET_BITS for whatever links them.
# AT_PER_OPERATOR_HEADERS keeps ATen/TensorOperators.h from including every operator.
target_compile_definitions(upcast_common INTERFACE AT_PER_OPERATOR_HEADERS UPCAST_HAS_CUDA=$<BOOL:${UPCAST_HAS_CUDA}>
  $<TARGET_PROPERTY:HDF5::HDF5,INTERFACE_COMPILE_DEFINITIONS>)
target_compile_options(upcast_common INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-fopenmp;-Wall;-Wextra;-Wshadow=local;-Wno-missing-field-initializers>"
  "$<$<AND:$<COMPILE_LANGUAGE:CXX>,$<BOOL:${UPCAST_WERROR}>>:-Werror>")
target_link_libraries(upcast_common INTERFACE LibTorch::cpu Threads::Threads fmt::fmt)
target_link_options(upcast_common INTERFACE -fopenmp)
if(UPCAST_SANITIZE)
  # With sanitizers, GCC reports uninitialized values that are not there, in <regex> for one.
  target_compile_options(upcast_common INTERFACE "$<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-maybe-uninitialized>")
  target_compile_options(upcast_common INTERFACE
    "$<$<COMPILE_LANGUAGE:CXX>:-fsanitize=${UPCAST_SANITIZE};-fno-sanitize-recover=all;-g1>")
  target_link_options(upcast_common INTERFACE "-fsanitize=${UPCAST_SANITIZE}")
endif()

file(CONFIGURE OUTPUT "${PROJECT_BINARY_DIR}/pch.cpp" CONTENT "")
add_library(upcast_pch OBJECT "${PROJECT_BINARY_DIR}/pch.cpp")
target_link_libraries(upcast_pch PRIVATE upcast_common nlohmann_json::nlohmann_json)
target_precompile_headers(upcast_pch PRIVATE
  <ATen/core/Tensor.h> <ATen/TensorOperators.h> <fmt/format.h> <fmt/ranges.h> <nlohmann/json.hpp>
  <filesystem> <fstream> <map> <span> <thread>)

# upcast_library(NAME "FOLDER;..." [dependencies...]): the static library upcast_NAME, from their .cpp files.
function(upcast_library name folders)
  list(TRANSFORM folders APPEND "/*.cpp")
  file(GLOB sources CONFIGURE_DEPENDS ${folders})
  add_library(upcast_${name} STATIC ${sources})
  target_link_libraries(upcast_${name} PUBLIC upcast_common ${ARGN})
  target_precompile_headers(upcast_${name} REUSE_FROM upcast_pch)
endfunction()

# upcast_test_program(NAME FOLDER [dependencies...]): the GoogleTest program NAME_test, from FOLDER's .cpp files.
function(upcast_test_program name folder)
  file(GLOB sources CONFIGURE_DEPENDS "${folder}/*.cpp")
  add_executable(${name}_test ${sources})
  target_link_libraries(${name}_test PRIVATE upcast_common GTest::gmock ${ARGN})
  target_precompile_headers(${name}_test REUSE_FROM upcast_pch)
  set_target_properties(${name}_test PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/tests")
endfunction()

cmake_minimum_required(VERSION 3.26)
project(upcast VERSION 0.1.0 LANGUAGES C CXX)

set(UPCAST_CUDA AUTO CACHE STRING "Build the CUDA kernels and the NCCL backend: AUTO, ON or OFF")
set(UPCAST_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")
option(UPCAST_TESTS "Build the C++ tests" ON)
option(UPCAST_WERROR "Treat compiler warnings as errors" OFF)

list(APPEND CMAKE_MODULE_PATH "${PROJECT_SOURCE_DIR}/cmake")
include(Dependencies)
include(Targets)

add_subdirectory(kernels)
add_subdirectory(dist)
add_subdirectory(src)
if(UPCAST_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()

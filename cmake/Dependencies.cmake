# Finds every outside library. Sets UPCAST_HAS_CUDA and, with it, defines upcast::cudart, upcast::cudnn and
# upcast::nccl.

find_package(Python REQUIRED COMPONENTS Interpreter)
find_package(LibTorch 2.10 REQUIRED)
find_package(Threads REQUIRED)
find_package(MPI REQUIRED COMPONENTS C)
find_package(HDF5 REQUIRED COMPONENTS C)
find_package(yaml-cpp REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(fmt REQUIRED)
find_package(hwy REQUIRED)
find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)
find_library(XXHASH_LIBRARY xxhash REQUIRED)
find_path(PCRE2_INCLUDE_DIR pcre2.h REQUIRED)
find_library(PCRE2_LIBRARY pcre2-8 REQUIRED)

if(NOT TARGET yaml-cpp::yaml-cpp)
  add_library(yaml-cpp::yaml-cpp ALIAS yaml-cpp)
endif()

# The wheel ships headers of another fmt version. A link that is searched first selects the installed one.
get_target_property(fmt_include fmt::fmt INTERFACE_INCLUDE_DIRECTORIES)
file(MAKE_DIRECTORY "${PROJECT_BINARY_DIR}/include")
file(CREATE_LINK "${fmt_include}/fmt" "${PROJECT_BINARY_DIR}/include/fmt" SYMBOLIC)
include_directories(BEFORE SYSTEM "${PROJECT_BINARY_DIR}/include")

set(UPCAST_HAS_CUDA OFF)
if(UPCAST_CUDA AND TARGET LibTorch::cuda)
  include(CheckLanguage)
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER)
    set(UPCAST_HAS_CUDA ON)
  endif()
endif()
if(UPCAST_CUDA AND NOT UPCAST_CUDA STREQUAL "AUTO" AND NOT UPCAST_HAS_CUDA)
  message(FATAL_ERROR "UPCAST_CUDA=ON needs nvcc and a CUDA build of LibTorch.")
endif()
message(STATUS "CUDA kernels and NCCL: ${UPCAST_HAS_CUDA}")

if(UPCAST_HAS_CUDA)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
    # Machine code runs on later minor versions of its generation. The PTX serves other generations, but only under a
    # driver that is as new as nvcc, so Blackwell gets machine code from every nvcc that knows it (12.8 and later).
    # It is made from 9.0's PTX, as the driver would make it: nvcc's front end takes most of the time, and runs once.
    set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 89-real 90)
    execute_process(COMMAND "${CMAKE_CUDA_COMPILER}" --list-gpu-code OUTPUT_VARIABLE known_gpus)
    foreach(blackwell 100 120)
      if(known_gpus MATCHES "sm_${blackwell}")
        add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:--generate-code=arch=compute_90$<COMMA>code=sm_${blackwell}>")
      endif()
    endforeach()
  endif()
  set(CMAKE_CUDA_RUNTIME_LIBRARY None)
  enable_language(CUDA)
  find_package(CUDAToolkit REQUIRED)

  # One process must hold one CUDA runtime, one cuDNN and one NCCL, so those that the wheel loads come first.
  get_filename_component(wheels "${LibTorch_INCLUDE_DIR}/../../nvidia" ABSOLUTE)
  find_library(CUDART_LIBRARY NAMES libcudart.so.${CUDAToolkit_VERSION_MAJOR} REQUIRED
    HINTS "${wheels}/cu${CUDAToolkit_VERSION_MAJOR}/lib" "${wheels}/cuda_runtime/lib" "${CUDAToolkit_LIBRARY_DIR}")
  find_library(NCCL_LIBRARY NAMES libnccl.so.2 REQUIRED HINTS "${wheels}/nccl/lib" "${CUDAToolkit_LIBRARY_DIR}")
  find_path(NCCL_INCLUDE_DIR nccl.h REQUIRED HINTS "${wheels}/nccl/include" ${CUDAToolkit_INCLUDE_DIRS})
  find_library(CUDNN_LIBRARY NAMES libcudnn.so.9 REQUIRED HINTS "${wheels}/cudnn/lib" "${CUDAToolkit_LIBRARY_DIR}")
  find_path(CUDNN_INCLUDE_DIR cudnn.h REQUIRED HINTS "${wheels}/cudnn/include" ${CUDAToolkit_INCLUDE_DIRS})
  # cuDNN's frontend refers to NVRTC.
  set(nvrtc_wheels "${wheels}/cu${CUDAToolkit_VERSION_MAJOR}" "${wheels}/cuda_nvrtc")
  find_library(NVRTC_LIBRARY NAMES libnvrtc.so.${CUDAToolkit_VERSION_MAJOR} REQUIRED
    HINTS ${nvrtc_wheels} "${CUDAToolkit_LIBRARY_DIR}" PATH_SUFFIXES lib)
  find_path(NVRTC_INCLUDE_DIR nvrtc.h REQUIRED HINTS ${CUDAToolkit_INCLUDE_DIRS} ${nvrtc_wheels} PATH_SUFFIXES include)
  # Its wheel puts the headers straight into site-packages.
  find_path(CUDNN_FRONTEND_INCLUDE_DIR cudnn_frontend.h HINTS "${LibTorch_INCLUDE_DIR}/../../include")
  if(NOT CUDNN_FRONTEND_INCLUDE_DIR)
    message(FATAL_ERROR "The CUDA kernels need the headers of cuDNN's frontend. Run launch/setup, or\n"
      "  pip install --no-deps -r ${PROJECT_SOURCE_DIR}/launch/requirements/cudnn.txt\n"
      "beside PyTorch, or pass -DCUDNN_FRONTEND_INCLUDE_DIR=<folder with cudnn_frontend.h>.")
  endif()

  add_library(upcast::cudart INTERFACE IMPORTED)
  target_include_directories(upcast::cudart INTERFACE ${CUDAToolkit_INCLUDE_DIRS})
  target_link_libraries(upcast::cudart INTERFACE "${CUDART_LIBRARY}" LibTorch::cuda)

  add_library(upcast::cudnn INTERFACE IMPORTED)
  target_include_directories(upcast::cudnn INTERFACE
    "${CUDNN_FRONTEND_INCLUDE_DIR}" "${CUDNN_INCLUDE_DIR}" "${NVRTC_INCLUDE_DIR}")
  target_compile_definitions(upcast::cudnn INTERFACE CUDNN_FRONTEND_SKIP_JSON_LIB)
  target_link_libraries(upcast::cudnn INTERFACE "${CUDNN_LIBRARY}" "${NVRTC_LIBRARY}" upcast::cudart)

  add_library(upcast::nccl INTERFACE IMPORTED)
  target_include_directories(upcast::nccl INTERFACE "${NCCL_INCLUDE_DIR}")
  target_link_libraries(upcast::nccl INTERFACE "${NCCL_LIBRARY}" upcast::cudart)
endif()

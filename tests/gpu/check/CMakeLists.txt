# The recorder of `launch/gpu-check profile`. LibTorch itself loads the wheel's CUPTI, so that one comes first.
set(cupti_hints "${wheels}/cu${CUDAToolkit_VERSION_MAJOR}" "${wheels}/cuda_cupti"
  "${CUDAToolkit_TARGET_DIR}" "${CUDAToolkit_TARGET_DIR}/extras/CUPTI")
find_path(CUPTI_INCLUDE_DIR cupti.h HINTS ${cupti_hints} PATH_SUFFIXES include)
find_library(CUPTI_LIBRARY NAMES libcupti.so.${CUDAToolkit_VERSION_MAJOR} HINTS ${cupti_hints} PATH_SUFFIXES lib lib64)
if(NOT CUPTI_INCLUDE_DIR OR NOT CUPTI_LIBRARY)
  message(WARNING "CUPTI was not found, so launch/gpu-check profile and launch/bundle will not work.")
  return()
endif()

add_library(gpu_recorder MODULE recorder.cpp)
target_include_directories(gpu_recorder SYSTEM PRIVATE "${CUPTI_INCLUDE_DIR}" ${CUDAToolkit_INCLUDE_DIRS})
target_include_directories(gpu_recorder PRIVATE "${PROJECT_SOURCE_DIR}")
target_compile_options(gpu_recorder PRIVATE -Wall -Wextra $<$<BOOL:${UPCAST_WERROR}>:-Werror>)
target_link_libraries(gpu_recorder PRIVATE "${CUPTI_LIBRARY}" Threads::Threads)
set_target_properties(gpu_recorder PROPERTIES PREFIX "" LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/tests")

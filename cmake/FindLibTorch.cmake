# Finds LibTorch under LibTorch_ROOT or CMAKE_PREFIX_PATH: a wheel's torch/ folder, an unpacked libtorch or a
# conda prefix. LibTorch's own TorchConfig.cmake is not used, because with a CUDA build it fails on a machine
# without a toolkit and rewrites the CUDA flags of the project.
#
# Defines LibTorch::cpu, and LibTorch::cuda when the build has it.

# Without a hint, the wheel of the Python in use.
if(NOT LibTorch_ROOT AND NOT LibTorch_INCLUDE_DIR)
  execute_process(COMMAND "${Python_EXECUTABLE}" -c
    "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0], end='')"
    OUTPUT_VARIABLE wheel ERROR_QUIET)
endif()

find_path(LibTorch_INCLUDE_DIR ATen/ATen.h HINTS ${wheel} PATH_SUFFIXES include)
foreach(name c10 torch_cpu c10_cuda torch_cuda)
  find_library(LibTorch_${name} ${name} HINTS ${wheel} PATH_SUFFIXES lib)
endforeach()

set(version_header "${LibTorch_INCLUDE_DIR}/torch/headeronly/version.h")
if(EXISTS "${version_header}")
  file(READ "${version_header}" text)
  string(REGEX MATCH "TORCH_VERSION_MAJOR ([0-9]+).*#define TORCH_VERSION_MINOR ([0-9]+)" _ "${text}")
  set(LibTorch_VERSION "${CMAKE_MATCH_1}.${CMAKE_MATCH_2}")
endif()

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(LibTorch
  REQUIRED_VARS LibTorch_torch_cpu LibTorch_c10 LibTorch_INCLUDE_DIR LibTorch_VERSION
  VERSION_VAR LibTorch_VERSION
  REASON_FAILURE_MESSAGE "Run launch/setup, or pass -DLibTorch_ROOT=<folder with include/ and lib/>.")

if(LibTorch_FOUND AND NOT TARGET LibTorch::cpu)
  add_library(LibTorch::cpu INTERFACE IMPORTED)
  target_include_directories(LibTorch::cpu INTERFACE "${LibTorch_INCLUDE_DIR}")
  target_link_libraries(LibTorch::cpu INTERFACE "${LibTorch_torch_cpu}" "${LibTorch_c10}")
  # The wheel's libraries find their own dependencies at run time, through their RPATH.
  target_link_options(LibTorch::cpu INTERFACE "LINKER:--allow-shlib-undefined")

  if(LibTorch_torch_cuda AND LibTorch_c10_cuda)
    add_library(LibTorch::cuda INTERFACE IMPORTED)
    # torch_cuda registers its operators when it is loaded, so it stays even if no symbol of it is named.
    target_link_libraries(LibTorch::cuda INTERFACE
      "-Wl,--push-state,--no-as-needed" "${LibTorch_torch_cuda}" "-Wl,--pop-state"
      "${LibTorch_c10_cuda}" LibTorch::cpu)
  endif()
endif()

# Installs bin/upcast and share/upcast/upcast_data, for `cmake --install` and for wheels. The program looks for
# LibTorch and Python in the environment that it is installed into, so it needs neither checkout nor build.

if(SKBUILD)
  set(program_folder "${SKBUILD_SCRIPTS_DIR}")
  set(data_folder "${SKBUILD_DATA_DIR}/share/upcast")
else()
  set(program_folder bin)
  set(data_folder share/upcast)
endif()

foreach(minor RANGE 10 14)
  foreach(packages site-packages dist-packages)
    foreach(folder torch/lib nvidia/cu13/lib nvidia/cuda_runtime/lib nvidia/cuda_nvrtc/lib nvidia/cudnn/lib
        nvidia/nccl/lib)
      list(APPEND search_path "$ORIGIN/../lib/python3.${minor}/${packages}/${folder}")
    endforeach()
  endforeach()
endforeach()

# Then where the build found its libraries. A wheel's LibTorch lay in a temporary folder, which must not be searched.
set(libraries ${MPI_C_LIBRARIES} ${HDF5_C_LIBRARIES} "${XXHASH_LIBRARY}" "${PCRE2_LIBRARY}")
if(NOT SKBUILD)
  list(PREPEND libraries "${LibTorch_torch_cpu}" ${CUDART_LIBRARY} ${CUDNN_LIBRARY} ${NVRTC_LIBRARY} ${NCCL_LIBRARY})
  set_target_properties(upcast PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
endif()
foreach(library ${libraries})
  get_filename_component(folder "${library}" DIRECTORY)
  list(APPEND search_path "${folder}")
endforeach()
list(REMOVE_DUPLICATES search_path)
# Otherwise CMake pads the built program's path with empty entries, which mean the working directory.
set_target_properties(upcast PROPERTIES INSTALL_RPATH "${search_path}" BUILD_WITH_INSTALL_RPATH ON)

install(TARGETS upcast RUNTIME DESTINATION "${program_folder}")
install(DIRECTORY "${PROJECT_SOURCE_DIR}/src/data/upcast_data" DESTINATION "${data_folder}"
  FILES_MATCHING PATTERN "*.py" PATTERN __pycache__ EXCLUDE PATTERN ".*" EXCLUDE)

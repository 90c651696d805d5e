# Installs bin/upcast and share/upcast, for `cmake --install` and for wheels. The program takes LibTorch and Python
# from the environment that it is installed into, so it needs neither checkout nor build.
#
# share/upcast/python holds the Python package, which a wheel puts in site-packages instead. share/upcast/interpreter
# names the Python that runs it, by an absolute path or one relative to the program. share/upcast/mpirun names the
# launcher of the MPI that the program is linked to. The build tree has a share/upcast of its own.

set(built_share "${PROJECT_BINARY_DIR}/share/upcast")
file(WRITE "${built_share}/interpreter" "${Python_EXECUTABLE}\n")
file(WRITE "${built_share}/mpirun" "${MPIEXEC_EXECUTABLE}\n")
file(CREATE_LINK "${PROJECT_SOURCE_DIR}/src/python" "${built_share}/python" SYMBOLIC)

if(SKBUILD)
  set(program_folder "${SKBUILD_SCRIPTS_DIR}")
  set(data_folder "${SKBUILD_DATA_DIR}/share/upcast")
  set(packages_folder "${SKBUILD_PLATLIB_DIR}")
else()
  set(program_folder bin)
  set(data_folder share/upcast)
  set(packages_folder share/upcast/python)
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
install(DIRECTORY "${PROJECT_SOURCE_DIR}/src/python/upcast" DESTINATION "${packages_folder}"
  FILES_MATCHING PATTERN "*.py" PATTERN py.typed PATTERN __pycache__ EXCLUDE PATTERN ".*" EXCLUDE)
install(FILES "${built_share}/mpirun" DESTINATION "${data_folder}")

# A wheel goes into an environment, whose python3 lies beside the program. A prefix that has none keeps the build's.
set(beside_program "${PROJECT_BINARY_DIR}/share/environment/interpreter")
file(WRITE "${beside_program}" "python3\n")
if(SKBUILD)
  install(FILES "${beside_program}" DESTINATION "${data_folder}")
else()
  string(CONFIGURE [[
    set(interpreter "@built_share@/interpreter")
    if(EXISTS "${CMAKE_INSTALL_PREFIX}/bin/python3")
      set(interpreter "@beside_program@")
    endif()
    # The two are equally old, so one would pass for an up-to-date copy of the other.
    file(REMOVE "$ENV{DESTDIR}${CMAKE_INSTALL_PREFIX}/@data_folder@/interpreter")
    file(INSTALL "${interpreter}" DESTINATION "${CMAKE_INSTALL_PREFIX}/@data_folder@")
  ]] install_interpreter @ONLY)
  install(CODE "${install_interpreter}")
endif()

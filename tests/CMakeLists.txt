find_package(GTest REQUIRED)

# The programs in build/tests/*/ look for ../share/upcast, as an installed one does.
file(CREATE_LINK ../share "${CMAKE_CURRENT_BINARY_DIR}/share" SYMBOLIC)

# Each folder under unit/ declares its own programs.
file(GLOB suites CONFIGURE_DEPENDS unit/*/CMakeLists.txt)
foreach(suite ${suites})
  get_filename_component(folder "${suite}" DIRECTORY)
  add_subdirectory("${folder}")
endforeach()

if(UPCAST_HAS_CUDA)
  add_subdirectory(gpu/check)
endif()

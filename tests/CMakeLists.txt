find_package(GTest REQUIRED)

# Each folder under unit/ declares its own programs.
file(GLOB suites CONFIGURE_DEPENDS unit/*/CMakeLists.txt)
foreach(suite ${suites})
  get_filename_component(folder "${suite}" DIRECTORY)
  add_subdirectory("${folder}")
endforeach()

if(UPCAST_HAS_CUDA)
  add_subdirectory(gpu/check)
endif()

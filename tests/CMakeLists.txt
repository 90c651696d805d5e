find_package(GTest REQUIRED)

# The programs in build/tests/*/ look for ../share/upcast, as an installed one does.
file(CREATE_LINK ../share "${CMAKE_CURRENT_BINARY_DIR}/share" SYMBOLIC)

# upcast_variant(NAME "SOURCE;..." [dependencies...]): build/tests/NAME/upcast, the program with its own objects
# in the place of the libraries' members.
function(upcast_variant name sources)
  get_target_property(libraries upcast LINK_LIBRARIES)
  add_executable(upcast_${name} ${sources} $<TARGET_OBJECTS:upcast>)
  target_link_libraries(upcast_${name} PRIVATE ${ARGN} ${libraries})
  target_precompile_headers(upcast_${name} REUSE_FROM upcast_pch)
  set_target_properties(upcast_${name} PROPERTIES OUTPUT_NAME upcast
    RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/tests/${name}")
endfunction()

# Each folder under unit/ declares its own programs.
file(GLOB suites CONFIGURE_DEPENDS unit/*/CMakeLists.txt)
foreach(suite ${suites})
  get_filename_component(folder "${suite}" DIRECTORY)
  add_subdirectory("${folder}")
endforeach()

if(UPCAST_HAS_CUDA)
  add_subdirectory(gpu/check)
endif()

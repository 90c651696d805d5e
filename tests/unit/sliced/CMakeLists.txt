# The program, with token tables that are cut as finely as a test asks. tests/harness/launch.py runs it. Its own
# rows_per_slice takes the place of the library's.
get_target_property(libraries upcast LINK_LIBRARIES)
add_executable(upcast_sliced slice_rows.cpp $<TARGET_OBJECTS:upcast>)
target_link_libraries(upcast_sliced PRIVATE ${libraries})
target_precompile_headers(upcast_sliced REUSE_FROM upcast_pch)
set_target_properties(upcast_sliced PROPERTIES OUTPUT_NAME upcast RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/tests/sliced")

add_library(host_backed_device OBJECT host_backed_device.cpp lagging_stream.cpp)
target_link_libraries(host_backed_device PRIVATE upcast_common)
target_precompile_headers(host_backed_device REUSE_FROM upcast_pch)

# The program, on a device that is not the CPU. tests/gpu/test_other_device.py runs it. Its own choose_device
# takes the place of the library's.
get_target_property(libraries upcast LINK_LIBRARIES)
add_executable(upcast_other_device other_device.cpp $<TARGET_OBJECTS:upcast>)
target_link_libraries(upcast_other_device PRIVATE host_backed_device ${libraries})
target_precompile_headers(upcast_other_device REUSE_FROM upcast_pch)
set(folder "${PROJECT_BINARY_DIR}/tests/other_device")
set_target_properties(upcast_other_device PROPERTIES OUTPUT_NAME upcast RUNTIME_OUTPUT_DIRECTORY "${folder}")

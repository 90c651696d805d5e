add_library(host_backed_device OBJECT host_backed_device.cpp lagging_stream.cpp)
target_link_libraries(host_backed_device PRIVATE upcast_common)
target_precompile_headers(host_backed_device REUSE_FROM upcast_pch)

# The program, on a device that is not the CPU. tests/gpu/test_other_device.py runs it. Its own choose_device
# takes the place of the library's.
upcast_variant(other_device other_device.cpp host_backed_device)

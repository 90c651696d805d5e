upcast_test_program(dist . upcast_dist)

function(dist_test name ranks filter)
  add_test(NAME ${name} COMMAND ${MPIEXEC_EXECUTABLE} ${MPIEXEC_NUMPROC_FLAG} ${ranks}
    $<TARGET_FILE:dist_test> --gtest_brief=1 --gtest_filter=${filter})
  set_tests_properties(${name} PROPERTIES TIMEOUT 300)
endfunction()

foreach(ranks 1 2 3 4)
  dist_test(dist_on_${ranks}_ranks ${ranks} "-*Gibibytes")
endforeach()
dist_test(dist_on_18_ranks 18 "Routes.Carry*:Together.*:Agreement.*")
dist_test(dist_beyond_2_gib 2 "*Gibibytes")

# Run by tests/faults/test_watchdog.py.
add_executable(dist_scenario scenario/main.cpp)
target_link_libraries(dist_scenario PRIVATE upcast_dist)
target_precompile_headers(dist_scenario REUSE_FROM upcast_pch)
set_target_properties(dist_scenario PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/tests")

# Preloaded by tests/harness/rank_counts.py.
add_library(call_counter MODULE counter/counter.cpp)
target_link_libraries(call_counter PRIVATE MPI::MPI_C ${CMAKE_DL_LIBS})
target_compile_definitions(call_counter PRIVATE OMPI_SKIP_MPICXX MPICH_SKIP_MPICXX)
set_target_properties(call_counter PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/tests")

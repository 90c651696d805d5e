upcast_test_program(checkpoint . upcast_checkpoint)

function(checkpoint_test name ranks filter)
  add_test(NAME ${name} COMMAND ${MPIEXEC_EXECUTABLE} ${MPIEXEC_NUMPROC_FLAG} ${ranks}
    $<TARGET_FILE:checkpoint_test> --gtest_brief=1 --gtest_filter=${filter})
  set_tests_properties(${name} PROPERTIES TIMEOUT 300)
endfunction()

checkpoint_test(checkpoint_on_1_rank 1 "-ManyRanks.*:Handover.*")
checkpoint_test(checkpoint_on_3_ranks 3 "-OneRank.*:Handover.Reads")
checkpoint_test(checkpoint_from_3_ranks_to_2 2 "Handover.Reads")
set_tests_properties(checkpoint_on_3_ranks PROPERTIES FIXTURES_SETUP checkpoint_handover)
set_tests_properties(checkpoint_from_3_ranks_to_2 PROPERTIES FIXTURES_REQUIRED checkpoint_handover)

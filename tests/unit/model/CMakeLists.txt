# The cases and the checks are a library, because the tests of the engine and of the simulated GPU use them too.
upcast_library(layer_checks support upcast_model)

upcast_test_program(model . upcast_layer_checks GTest::gtest_main)
add_test(NAME model COMMAND model_test --gtest_brief=1 WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}")
set_tests_properties(model PROPERTIES TIMEOUT 300 ENVIRONMENT OMP_NUM_THREADS=1)

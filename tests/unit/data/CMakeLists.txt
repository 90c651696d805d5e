upcast_test_program(data . upcast_data GTest::gtest_main)
# Beside the program, where the Python package is found.
set_target_properties(data_test PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")
add_test(NAME data COMMAND data_test --gtest_brief=1)
set_tests_properties(data PROPERTIES TIMEOUT 300)

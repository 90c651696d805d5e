upcast_test_program(report . upcast_run GTest::gtest_main)
add_test(NAME report COMMAND report_test --gtest_brief=1 WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}")
set_tests_properties(report PROPERTIES TIMEOUT 120)

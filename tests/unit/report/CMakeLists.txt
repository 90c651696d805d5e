upcast_test_program(report . upcast_report GTest::gtest_main)
add_test(NAME report COMMAND report_test --gtest_brief=1)
set_tests_properties(report PROPERTIES TIMEOUT 120)

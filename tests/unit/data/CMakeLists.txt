upcast_test_program(data . upcast_data GTest::gtest_main)
add_test(NAME data COMMAND data_test --gtest_brief=1)
set_tests_properties(data PROPERTIES TIMEOUT 300)

upcast_test_program(base . upcast_base GTest::gtest_main)
add_test(NAME base COMMAND base_test --gtest_brief=1)
set_tests_properties(base PROPERTIES TIMEOUT 300)

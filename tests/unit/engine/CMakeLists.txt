upcast_test_program(engine . upcast_engine GTest::gtest_main)
add_test(NAME engine COMMAND engine_test --gtest_brief=1)
set_tests_properties(engine PROPERTIES TIMEOUT 300)

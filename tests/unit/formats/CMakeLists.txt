upcast_test_program(formats . upcast_peft GTest::gtest_main)
add_test(NAME formats COMMAND formats_test --gtest_brief=1)
set_tests_properties(formats PROPERTIES TIMEOUT 120)

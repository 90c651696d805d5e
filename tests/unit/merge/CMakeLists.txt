upcast_test_program(merge . upcast_merge GTest::gtest_main)
add_test(NAME merge COMMAND merge_test --gtest_brief=1)
set_tests_properties(merge PROPERTIES TIMEOUT 300)

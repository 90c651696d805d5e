upcast_test_program(config . upcast_config GTest::gtest_main)
add_test(NAME config COMMAND config_test --gtest_brief=1 WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}")
set_tests_properties(config PROPERTIES TIMEOUT 120)

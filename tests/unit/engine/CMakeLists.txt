upcast_test_program(engine . upcast_engine upcast_layer_checks GTest::gtest_main)
add_test(NAME engine COMMAND engine_test --gtest_brief=1)
set_tests_properties(engine PROPERTIES TIMEOUT 300 ENVIRONMENT OMP_NUM_THREADS=1)

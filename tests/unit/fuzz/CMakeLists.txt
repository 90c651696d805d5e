# `run` links this with clang's libFuzzer. Here it is only compiled, so that it keeps up with the parsers.
add_library(parser_fuzzer OBJECT parser_fuzzer.cpp)
target_link_libraries(parser_fuzzer PRIVATE upcast_checkpoint upcast_peft)
target_precompile_headers(parser_fuzzer REUSE_FROM upcast_pch)

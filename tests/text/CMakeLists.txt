pergola_tests(text pergola_text pergola_formats)

# test_oracles.py finds this beside the main program.
add_executable(text_probe programs/probe.cpp)
target_compile_options(text_probe PRIVATE -O0)
target_link_libraries(text_probe PRIVATE pergola_text pergola_formats)

add_executable(text_benchmark EXCLUDE_FROM_ALL programs/benchmark.cpp)
target_link_libraries(text_benchmark PRIVATE pergola_text pergola_formats)

pergola_tests(text pergola_text pergola_formats)

add_executable(text_probe programs/probe.cpp)
target_compile_options(text_probe PRIVATE -O0)
target_link_libraries(text_probe PRIVATE pergola_text pergola_formats)
add_test(NAME text_oracles COMMAND "${PROJECT_SOURCE_DIR}/.env/tools/bin/python" -m pytest -q -rs "${CMAKE_CURRENT_SOURCE_DIR}")
set_tests_properties(text_oracles PROPERTIES ENVIRONMENT "PERGOLA_TEXT_PROBE=$<TARGET_FILE:text_probe>")

add_executable(text_benchmark EXCLUDE_FROM_ALL programs/benchmark.cpp)
target_link_libraries(text_benchmark PRIVATE pergola_text pergola_formats)

add_library(pergola_engine_support STATIC support/test_engine.cpp)
target_link_libraries(pergola_engine_support PUBLIC pergola_engine pergola_text pergola_model_support)
target_compile_options(pergola_engine_support PRIVATE -O0)

pergola_tests(engine pergola_engine_support)

# Measures the figures in docs/memory.md and docs/speculation.md.
add_executable(engine_figures EXCLUDE_FROM_ALL figures/figures.cpp)
target_compile_options(engine_figures PRIVATE -O0)
target_link_libraries(engine_figures PRIVATE pergola_engine_support)

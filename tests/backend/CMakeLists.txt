# The harness and the double-precision oracles, which would be slow unoptimised.
file(GLOB oracle_sources CONFIGURE_DEPENDS oracles/*.cpp)
add_library(pergola_backend_oracles STATIC ${oracle_sources})
target_link_libraries(pergola_backend_oracles PUBLIC pergola_model pergola_test_support)

pergola_tests(backend pergola_backend_oracles)

find_package(hwy REQUIRED)
target_link_libraries(backend_tests PRIVATE hwy::hwy)
foreach(instructions avx2 baseline)
  add_test(NAME backend_${instructions} COMMAND backend_tests --gtest_brief=1 --gtest_filter=*/cpu-*Long*:*Real*)
  set_tests_properties(backend_${instructions} PROPERTIES ENVIRONMENT PERGOLA_TEST_INSTRUCTIONS=${instructions})
endforeach()

#The harness and the double - precision oracles, which would be slow unoptimised.
file(GLOB oracle_sources CONFIGURE_DEPENDS oracles/*.cpp)
add_library(pergola_backend_oracles STATIC ${oracle_sources})
target_link_libraries(pergola_backend_oracles PUBLIC pergola_backend pergola_test_support)

pergola_tests(backend pergola_backend_oracles)

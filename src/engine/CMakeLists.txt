find_package(PkgConfig REQUIRED)
pkg_check_modules(xxhash REQUIRED IMPORTED_TARGET libxxhash)

pergola_layer(engine USES pergola_model)
target_link_libraries(pergola_engine PRIVATE PkgConfig::xxhash)

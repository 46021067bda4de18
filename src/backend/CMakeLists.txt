find_package(hwy REQUIRED)

pergola_layer(backend USES pergola_formats EXCLUDE "/cuda/")
target_link_libraries(pergola_backend PRIVATE hwy::hwy)
# A row must get the same bits from every instance of a kernel, so only the source may fuse a multiply with an add.
target_compile_options(pergola_backend PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off>")
add_subdirectory(cuda)

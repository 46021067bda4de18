add_library(pergola_writers STATIC folder_writer.cpp gguf_writer.cpp)
target_include_directories(pergola_writers PUBLIC "${CMAKE_CURRENT_SOURCE_DIR}")
target_link_libraries(pergola_writers PUBLIC pergola_formats)
# The bulk of their work is done in the formats layer.
target_compile_options(pergola_writers PRIVATE -O0)

add_executable(write-synthetic write_synthetic.cpp)
target_link_libraries(write-synthetic PRIVATE pergola_writers)

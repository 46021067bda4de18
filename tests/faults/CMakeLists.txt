add_executable(pergola_with_faults devices.cpp)
target_include_directories(pergola_with_faults PRIVATE "${PROJECT_SOURCE_DIR}/src" "${PROJECT_SOURCE_DIR}/tests")
target_compile_options(pergola_with_faults PRIVATE -O0)
target_link_libraries(pergola_with_faults PRIVATE pergola_cli pergola_backend)

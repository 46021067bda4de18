# Each .cpp file here is a fuzzer, which scripts/fuzz builds and runs. They share the objects of `./check asan`.
if(NOT PERGOLA_SANITIZER STREQUAL "address")
  return()
endif()

add_library(pergola_coverage STATIC driver/coverage.cpp)
target_compile_options(pergola_coverage PRIVATE -O2 -fno-sanitize=all)
target_link_options(pergola_coverage INTERFACE LINKER:--wrap=__sanitizer_cov_trace_pc)
foreach(layer formats text picture server)
  target_compile_options(pergola_${layer} PRIVATE -fsanitize-coverage=trace-pc)
  target_link_libraries(pergola_${layer} PRIVATE pergola_coverage)
endforeach()
# Loops over weights and pixels have nothing to tell a fuzzer, and would slow every test.
foreach(file formats/blocks formats/matrix formats/synthetic_blocks formats/trellis picture/resize)
  cmake_path(GET file PARENT_PATH layer)
  set_property(SOURCE "${PROJECT_SOURCE_DIR}/src/${file}.cpp" TARGET_DIRECTORY pergola_${layer}
               APPEND PROPERTY COMPILE_OPTIONS -fno-sanitize-coverage=trace-pc)
endforeach()

# libFuzzer comes with the linters' Clang.
file(GLOB libfuzzer CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/.env/tools/lib/clang/*/lib/linux/libclang_rt.fuzzer-x86_64.a")
add_library(pergola_fuzz_driver OBJECT EXCLUDE_FROM_ALL driver/driver.cpp driver/mutator.cpp ../formats/helpers.cpp)
target_link_libraries(pergola_fuzz_driver PUBLIC ${libfuzzer} pergola_server pergola_writers pergola_test_support)

file(GLOB fuzzers CONFIGURE_DEPENDS *.cpp)
foreach(source ${fuzzers})
  cmake_path(GET source STEM name)
  add_executable(fuzz_${name} EXCLUDE_FROM_ALL ${source})
  target_compile_options(fuzz_${name} PRIVATE -O0)
  target_link_libraries(fuzz_${name} PRIVATE pergola_fuzz_driver)
endforeach()
target_sources(fuzz_config PRIVATE "${PROJECT_SOURCE_DIR}/src/cli/options/config_file.cpp")
target_compile_options(fuzz_config PRIVATE -fsanitize-coverage=trace-pc)

find_package(GTest REQUIRED)

add_library(pergola_test_support STATIC support/paths.cpp)
target_include_directories(pergola_test_support PUBLIC "${CMAKE_CURRENT_SOURCE_DIR}")
target_compile_definitions(pergola_test_support PRIVATE PERGOLA_SOURCE_DIRECTORY="${PROJECT_SOURCE_DIR}")
target_link_libraries(pergola_test_support PUBLIC pergola_core GTest::gmock GTest::gtest_main)

# pergola_tests(NAME libraries...) makes NAME_tests from the .cpp files of this folder. Tests compile unoptimised,
# which halves their build time; oracles that need speed belong in a library.
function(pergola_tests name)
  file(GLOB sources CONFIGURE_DEPENDS *.cpp)
  add_executable(${name}_tests ${sources})
  target_compile_options(${name}_tests PRIVATE -O0)
  target_link_libraries(${name}_tests PRIVATE pergola_test_support ${ARGN})
  add_test(NAME ${name} COMMAND ${name}_tests --gtest_brief=1)
endfunction()

file(GLOB suites CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(suite ${suites})
  cmake_path(GET suite PARENT_PATH folder)
  add_subdirectory("${folder}")
endforeach()

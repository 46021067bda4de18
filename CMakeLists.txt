cmake_minimum_required(VERSION 3.28)
project(Pergola VERSION 0.1.0 LANGUAGES CXX)

option(PERGOLA_CUDA "Build the CUDA back end" OFF)
option(PERGOLA_TESTS "Build the tests" ON)

include(cmake/layers.cmake)
include(cmake/sanitizers.cmake)

find_package(Threads REQUIRED)
find_package(fmt REQUIRED)
find_package(spdlog REQUIRED)
find_package(nlohmann_json REQUIRED)

# Each layer may use only those before it.
foreach(layer core formats text picture backend model engine server convert lab cli)
  add_subdirectory(src/${layer})
endforeach()

include(cmake/install.cmake)

if(PERGOLA_TESTS)
  enable_testing()
  add_subdirectory(tools)
  add_subdirectory(tests)
endif()

add_subdirectory(benchmarks)

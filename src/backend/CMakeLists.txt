find_package(hwy REQUIRED)

pergola_layer(backend USES pergola_formats EXCLUDE "/cuda/")
target_link_libraries(pergola_backend PRIVATE hwy::hwy)
if(EXISTS "${CMAKE_CURRENT_SOURCE_DIR}/cuda/CMakeLists.txt")
  add_subdirectory(cuda)
else()
  target_sources(pergola_backend PRIVATE cuda/absent.cpp)
endif()

# Layouts and byte counts are plain C++, so that a build without CUDA can still plan for a card.
file(GLOB_RECURSE host_sources CONFIGURE_DEPENDS *.cpp)
if(NOT PERGOLA_CUDA)
  target_sources(pergola_backend PRIVATE ${host_sources})
  return()
endif()
list(FILTER host_sources EXCLUDE REGEX "absent\\.cpp$")
target_sources(pergola_backend PRIVATE ${host_sources})

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cu)
add_library(pergola_cuda OBJECT ${sources})
target_link_libraries(pergola_cuda PRIVATE pergola_core)
target_compile_options(pergola_cuda PRIVATE
  --expt-relaxed-constexpr -ftz=true -Werror=all-warnings -Xcompiler=-Wall,-Wextra,-Wno-missing-field-initializers,-Werror
  -Xfatbin=-compress-all)
find_library(PERGOLA_CUDA_RUNTIME libcudart_static.a HINTS ${CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES} REQUIRED)
target_sources(pergola_backend PRIVATE $<TARGET_OBJECTS:pergola_cuda>)
target_link_libraries(pergola_backend PRIVATE "${PERGOLA_CUDA_RUNTIME}" rt ${CMAKE_DL_LIBS})

find_package(hwy REQUIRED)

pergola_layer(convert USES pergola_engine pergola_text EXCLUDE "/cuda/")
target_link_libraries(pergola_convert PRIVATE hwy::hwy)
# Row operations are plain loops, written for the vectoriser.
set_source_files_properties(cpu/arithmetic.cpp vectors.cpp PROPERTIES COMPILE_OPTIONS -O3)
set_source_files_properties(convert.cpp openings.cpp output.cpp metadata.cpp work_folder.cpp
                            PROPERTIES COMPILE_OPTIONS -O1)

if(PERGOLA_CUDA)
  file(GLOB kernel_sources CONFIGURE_DEPENDS cuda/*.cu)
  add_library(pergola_convert_cuda OBJECT ${kernel_sources})
  target_link_libraries(pergola_convert_cuda PRIVATE pergola_core)
  target_compile_options(pergola_convert_cuda PRIVATE $<TARGET_PROPERTY:pergola_cuda,COMPILE_OPTIONS>)
  target_sources(pergola_convert PRIVATE $<TARGET_OBJECTS:pergola_convert_cuda>)
else()
  target_sources(pergola_convert PRIVATE cuda/absent.cpp)
endif()

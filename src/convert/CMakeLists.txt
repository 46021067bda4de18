find_package(hwy REQUIRED)

pergola_layer(convert USES pergola_engine pergola_text)
target_link_libraries(pergola_convert PRIVATE hwy::hwy)
# Row operations are plain loops, written for the vectoriser.
set_source_files_properties(cpu/arithmetic.cpp grid.cpp quantizer.cpp PROPERTIES COMPILE_OPTIONS -O3)
set_source_files_properties(convert.cpp openings.cpp output.cpp metadata.cpp work_folder.cpp
                            PROPERTIES COMPILE_OPTIONS -O1)

foreach(library png jpeg webpdemux webp gif)
  find_library(PICTURE_LIBRARY_${library} ${library} REQUIRED)
  list(APPEND codecs "${PICTURE_LIBRARY_${library}}")
endforeach()

pergola_layer(picture USES pergola_core)
target_link_libraries(pergola_picture PRIVATE ${codecs})
# The loops over pixels are written for the vectoriser.
target_compile_options(pergola_picture PRIVATE -O3)

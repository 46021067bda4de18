pergola_layer(lab USES pergola_server)
target_link_libraries(pergola_lab PRIVATE "${PICTURE_LIBRARY_png}")
pergola_embed(pergola_lab lab/assets.h pergola::lab::assets report/report.css report/report.js eval/passage.txt)
# The instruments mostly wait for the model.
target_compile_options(pergola_lab PRIVATE -O1)

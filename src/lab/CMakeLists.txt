pergola_layer(lab USES pergola_server)
pergola_embed(pergola_lab lab/assets.h pergola::lab::assets report/report.css report/report.js eval/passage.txt)
# The instruments mostly wait for the model.
target_compile_options(pergola_lab PRIVATE -O1)

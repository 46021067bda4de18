pergola_layer(lab USES pergola_server)
# The instruments wait for the model; only the comparison of logits is hot.
target_compile_options(pergola_lab PRIVATE -O1)
pergola_embed(pergola_lab lab/report/assets.h pergola::lab::assets report/report.css report/report.js)

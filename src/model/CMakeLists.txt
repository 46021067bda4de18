pergola_layer(model USES pergola_backend pergola_formats)

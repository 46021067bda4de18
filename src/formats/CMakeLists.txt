find_package(OpenSSL REQUIRED COMPONENTS Crypto)

pergola_layer(formats USES pergola_core nlohmann_json::nlohmann_json OpenSSL::Crypto ${CMAKE_DL_LIBS})

# Embedding rows are decoded here for every token, by loops written for the vectoriser.
set_source_files_properties(blocks.cpp trellis.cpp matrix.cpp PROPERTIES COMPILE_OPTIONS -O3)
set_source_files_properties(hub.cpp hub_client.cpp http.cpp PROPERTIES COMPILE_OPTIONS -O1)

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS chat_template.jinja)
file(READ chat_template.jinja template)
file(CONFIGURE OUTPUT chat_template.inc CONTENT "R\"jinja(@template@)jinja\"\n" @ONLY)
target_include_directories(pergola_formats PRIVATE "${CMAKE_CURRENT_BINARY_DIR}")

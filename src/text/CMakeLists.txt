include(xgrammar/provide.cmake)
find_library(PCRE2_LIBRARY pcre2-8 REQUIRED)
find_library(UTF8PROC_LIBRARY utf8proc REQUIRED)
find_library(XXHASH_LIBRARY libxxhash.a REQUIRED)

pergola_layer(text USES pergola_core nlohmann_json::nlohmann_json)
target_link_libraries(pergola_text PRIVATE xgrammar ${PCRE2_LIBRARY} ${UTF8PROC_LIBRARY} ${XXHASH_LIBRARY})

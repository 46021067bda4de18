find_package(OpenSSL REQUIRED COMPONENTS Crypto)
find_path(BOOST_HEADERS boost/beast.hpp REQUIRED)
find_library(CMARK_LIBRARY cmark-gfm REQUIRED)
find_library(CMARK_EXTENSIONS_LIBRARY cmark-gfm-extensions REQUIRED)

pergola_layer(server USES pergola_engine pergola_picture pergola_text pergola_formats nlohmann_json::nlohmann_json)
target_include_directories(pergola_server SYSTEM PRIVATE "${BOOST_HEADERS}")
pergola_embed(pergola_server server/page/assets.h pergola::server::assets
  page/index.html page/chat.css page/chat.js page/icon.svg)
target_link_libraries(pergola_server PRIVATE OpenSSL::Crypto "${CMARK_EXTENSIONS_LIBRARY}" "${CMARK_LIBRARY}")
target_compile_definitions(pergola_server PUBLIC PERGOLA_VERSION="${PROJECT_VERSION}")
# Nothing here is hot enough to repay a longer build.
target_compile_options(pergola_server PRIVATE -O1)

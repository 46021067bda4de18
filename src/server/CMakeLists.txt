find_path(BOOST_HEADERS boost/beast.hpp REQUIRED)
find_library(CMARK_LIBRARY cmark-gfm REQUIRED)
find_library(CMARK_EXTENSIONS_LIBRARY cmark-gfm-extensions REQUIRED)

# The chat page's files become string constants, named after them.
set(constants "")
foreach(file index.html chat.css chat.js icon.svg)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS page/${file})
  file(READ page/${file} text)
  string(MAKE_C_IDENTIFIER ${file} name)
  string(APPEND constants "inline constexpr std::string_view ${name} = R\"asset(${text})asset\";\n")
endforeach()
file(CONFIGURE OUTPUT generated/server/page/assets.h @ONLY CONTENT
  "#pragma once\n#include <string_view>\nnamespace pergola::server::assets {\n@constants@}\n")

pergola_layer(server USES pergola_engine pergola_text pergola_formats nlohmann_json::nlohmann_json)
target_include_directories(pergola_server SYSTEM PRIVATE "${BOOST_HEADERS}" "${CMAKE_CURRENT_BINARY_DIR}/generated")
target_link_libraries(pergola_server PRIVATE "${CMARK_EXTENSIONS_LIBRARY}" "${CMARK_LIBRARY}")
target_compile_definitions(pergola_server PUBLIC PERGOLA_VERSION="${PROJECT_VERSION}")
# Nothing here is hot enough to repay a longer build.
target_compile_options(pergola_server PRIVATE -O1)

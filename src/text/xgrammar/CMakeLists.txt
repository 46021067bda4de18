# Builds XGrammar's C++ library from SOURCE. Its own build uses link-time optimisation, which would slow each of our links.
cmake_minimum_required(VERSION 3.28)
project(XGrammar LANGUAGES CXX)

# XGrammar has no way to interrupt its parser, which an ambiguous grammar can keep busy for hours. So each of the
# parser's steps calls pergola_grammar_step, which constraint.cpp defines and which may throw.
set(parser_file "${SOURCE}/cpp/earley_parser.cc")
file(READ "${parser_file}" parser)
string(REGEX REPLACE "(EarleyParser::Predict\\([^{]*{)" "\\1 pergola_grammar_step();" patched "${parser}")
if(patched STREQUAL parser)
  message(FATAL_ERROR "EarleyParser::Predict is no longer in ${parser_file}")
endif()
file(WRITE "${parser_file}" "void pergola_grammar_step();\n${patched}")

file(GLOB sources "${SOURCE}/cpp/*.cc" "${SOURCE}/cpp/support/*.cc" "${SOURCE}/cpp/converter_ext/*.cc")
add_library(xgrammar STATIC ${sources})
set_target_properties(xgrammar PROPERTIES CXX_STANDARD 17 POSITION_INDEPENDENT_CODE ON)
target_include_directories(xgrammar PRIVATE "${SOURCE}/include" "${SOURCE}/3rdparty/picojson"
                                            "${SOURCE}/3rdparty/dlpack/include")
target_compile_definitions(xgrammar PRIVATE NDEBUG XGRAMMAR_ENABLE_CPPTRACE=0 XGRAMMAR_ENABLE_INTERNAL_CHECK=0)
target_compile_options(xgrammar PRIVATE -O1 -w)

list(FILTER sources INCLUDE REGEX "/(earley_parser|grammar_matcher|grammar_compiler|compiled_grammar)\\.cc$")
set_source_files_properties(${sources} PROPERTIES COMPILE_OPTIONS -O2)

install(TARGETS xgrammar DESTINATION lib)
install(DIRECTORY "${SOURCE}/include/" "${SOURCE}/3rdparty/dlpack/include/" DESTINATION include)
install(FILES "${SOURCE}/LICENSE" "${SOURCE}/NOTICE" DESTINATION share)

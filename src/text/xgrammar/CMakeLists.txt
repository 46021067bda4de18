# Builds XGrammar's C++ library from SOURCE. Its own build uses link-time optimisation, which would slow each of our links.
cmake_minimum_required(VERSION 3.28)
project(XGrammar LANGUAGES CXX)

# XGrammar cannot be interrupted, and a short grammar can keep its compiler or its parser busy for hours. So each pass
# of the compiler's loops, and each of the parser's steps, calls pergola_grammar_step, which may throw.
function(poll_after pattern)
  foreach(name ${ARGN})
    file(READ "${SOURCE}/cpp/${name}.cc" text)
    string(REGEX REPLACE "(${pattern})" "\\1 pergola_grammar_step();" patched "${text}")
    if(patched STREQUAL text)
      message(FATAL_ERROR "XGrammar's ${name}.cc no longer holds ${pattern}")
    endif()
    file(WRITE "${SOURCE}/cpp/${name}.cc" "void pergola_grammar_step();\n${patched}")
  endforeach()
endfunction()
poll_after("EarleyParser::Predict\\([^{]*{" earley_parser)
poll_after("\n +(for|while) \\([^{}]*\\) {" fsm fsm_builder grammar_builder grammar_compiler grammar_functor
           grammar_parser grammar_printer json_schema_converter regex_converter suffix_automata)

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

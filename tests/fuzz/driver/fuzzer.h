#pragma once

#include <string>
#include <string_view>
#include <vector>

// What each fuzzer defines.
namespace pergola::testing {

// Sound inputs to start from. Those that are JSON objects are mostly changed value by value, not byte by byte.
std::vector<std::string> seeds();

// May throw an Error, which is a refusal. Any other exception, or a failed expectation, is a finding.
void try_input(std::string_view input);

}  // namespace pergola::testing

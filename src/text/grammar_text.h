#pragma once

#include <optional>
#include <string>

#include "text/reply_format.h"
#include "text/value.h"

// What XGrammar is given to compile.
namespace pergola {

// EBNF for a reply made of calls that the format's tool_choice allows. Parameters come in any order, each of its
// schema's JSON type or among its listed values; what lies inside an array or object is only held to be JSON.
// The tags are required as single tokens where the vocabulary has them.
std::string call_grammar(const ReplyFormat& format, std::optional<Token> open_tag, std::optional<Token> close_tag);

enum class Loosening : uint8_t {
  large_bounds,  // Drops the bounds, patterns and lists that are large enough to make masks slow.
  all_details,   // Keeps only the structure, types and listed values.
};

// Undefined for a schema with too many parts to compile safely.
Value loosened(const Value& schema, Loosening loosening);

}  // namespace pergola

#pragma once

#include <functional>
#include <string>

#include "text/reply_format.h"
#include "text/value.h"

// What XGrammar is given to compile.
namespace pergola {

class Tokenizer;

// Gives the EBNF of a JSON Schema, or nothing if there is none.
using SchemaConverter = std::function<std::string(const Value&)>;

// EBNF for a reply made of calls that the format's tool_choice allows. Parameters come in any order, each of its
// schema's JSON type or among its listed values. The first 16 arrays and objects follow their schemas inside too; the
// others are only held to be JSON. The tags are required as single tokens where the vocabulary has them.
std::string call_grammar(const ReplyFormat& format, const Tokenizer& tokenizer, const SchemaConverter& convert);

// In a string with minLength or maxLength, XGrammar allows raw tabs, which are not JSON, and no escapes, so no quote or
// newline. This mends its printed grammar. Above 32 characters an escape counts as it is written towards maxLength,
// and minLength is enforced up to 128.
std::string with_escapes_in_bounded_strings(const std::string& grammar);

enum class Loosening : uint8_t {
  large_bounds,  // Drops the bounds, patterns and lists that are large enough to make masks slow.
  all_details,   // Keeps only the structure, types and listed values.
  outer_type,    // Keeps only the JSON type of the whole.
};

// Undefined for a schema with too many parts to compile safely, which `outer_type` never leaves.
Value loosened(const Value& schema, Loosening loosening);

}  // namespace pergola

#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "text/value.h"

namespace pergola::jinja {

struct Lexeme {
  enum class Kind : uint8_t { text, output_start, statement_start, tag_end, name, literal, symbol, end };

  Kind kind = Kind::end;
  std::string text;
  Value value;  // Of a literal.
  int line = 0;
};

// The last lexeme is of kind `end`. Whitespace control is already applied, and comments are gone.
std::vector<Lexeme> lex(std::string_view source);

struct Node {
  // Each kind's children follow it.
  enum class Kind : uint8_t {
    // Statements. An expression in their place is printed.
    block,       // Statements.
    branch,      // Pairs of a condition and a block.
    for_loop,    // Target, items, condition, block, block for no items.
    assignment,  // Target, expression.
    macro,       // Block, then a keyword for each parameter and its default. `value` is the macro.
    break_loop,
    continue_loop,
    // Expressions.
    literal,
    variable,
    list,         // Items.
    tuple,        // Items.
    dictionary,   // Pairs of a key and a value.
    attribute,    // Object.
    subscript,    // Object, key.
    slice,        // Object, start, stop, step.
    call,         // Variable, arguments.
    method,       // Object, arguments.
    filter,       // Object, arguments.
    test,         // Object, arguments.
    keyword,      // Expression: a named argument.
    logical_not,  // Operand.
    logical_and,  // Left, right.
    logical_or,   // Left, right.
    binary,       // Left, right. `name` is the operator.
    conditional,  // Condition, then, else.
    capture,      // Block, whose output is the value.
  };

  Kind kind = Kind::literal;
  std::string name;
  int symbol = 0;  // A variable's, macro's or keyword's index in Program::symbols.
  Value value;
  std::vector<Node> children;
  int line = 0;
  int height = 0;
};

struct Program {
  Node body;
  std::vector<Node> macros;
  std::vector<std::string> symbols;  // The first is "loop".
};

Program parse(std::string_view source);

}  // namespace pergola::jinja

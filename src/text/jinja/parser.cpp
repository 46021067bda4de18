#include <algorithm>
#include <unordered_map>

#include "core/error.h"
#include "text/jinja/syntax.h"

namespace pergola::jinja {
namespace {

using Kind = Node::Kind;
using Words = std::initializer_list<std::string_view>;

constexpr size_t max_source_bytes = size_t{1} << 20;
constexpr int max_nesting = 100;
constexpr int max_height = 200;  // A chain such as a + b + c grows the tree without nesting in the source.

class Parser {
 public:
  explicit Parser(std::string_view source) : lexemes_(lex(source)) { intern("loop"); }

  Program run() {
    program_.body = block({});
    return std::move(program_);
  }

 private:
  class Nesting {
   public:
    explicit Nesting(Parser& parser) : depth_(parser.nesting_) {
      if (++depth_ > max_nesting) parser.refuse("the template nests too deeply");
    }
    Nesting(const Nesting&) = delete;
    Nesting& operator=(const Nesting&) = delete;
    ~Nesting() { --depth_; }

   private:
    int& depth_;
  };

  const Lexeme& peek(size_t ahead = 0) const { return lexemes_[std::min(position_ + ahead, lexemes_.size() - 1)]; }
  const Lexeme& take() { return lexemes_[std::min(position_++, lexemes_.size() - 1)]; }
  [[noreturn]] void refuse(std::string_view fault) const { fail("line {}: {}", peek().line, fault); }
  [[noreturn]] void expected(std::string_view wanted) const {
    fail("line {}: expected {}, found {}", peek().line, wanted, peek().text.empty() ? "the end" : peek().text.c_str());
  }

  bool sees(Words words, size_t ahead = 0) const {
    const Lexeme& next = peek(ahead);
    return (next.kind == Lexeme::Kind::name || next.kind == Lexeme::Kind::symbol) &&
           std::ranges::find(words, next.text) != words.end();
  }
  bool skip(std::string_view word) {
    const bool found = sees({word});
    position_ += found ? 1 : 0;
    return found;
  }
  void expect(std::string_view word) {
    if (!skip(word)) expected(word);
  }
  void expect_tag_end() {
    if (peek().kind != Lexeme::Kind::tag_end) expected("the end of the tag");
    take();
  }
  const std::string& name() {
    if (peek().kind != Lexeme::Kind::name) expected("a name");
    return take().text;
  }

  int intern(const std::string& text) {
    const auto [entry, is_new] = symbols_.try_emplace(text, static_cast<int>(symbols_.size()));
    if (is_new) program_.symbols.push_back(text);
    return entry->second;
  }

  void adopt(Node& parent, Node child) const {
    parent.height = std::max(parent.height, child.height + 1);
    if (parent.height > max_height) refuse("the template nests too deeply");
    parent.children.push_back(std::move(child));
  }
  template <typename... Children>
  Node make(Kind kind, Children... children) const {
    Node node{.kind = kind, .line = peek().line};
    (adopt(node, std::move(children)), ...);
    return node;
  }
  Node named(Node node, const std::string& text) {
    node.name = text;
    node.symbol = intern(text);
    return node;
  }
  Node literal(Value value) const { return {.value = std::move(value), .line = peek().line}; }

  // Statements up to a tag that starts with one of `closers`, whose name is left to be read.
  Node block(Words closers) {
    const Nesting nesting(*this);
    Node node = make(Kind::block);
    while (true) {
      const Lexeme& next = take();
      if (next.kind == Lexeme::Kind::end) {
        if (closers.size() != 0) expected(*closers.begin());
        return node;
      }
      if (next.kind == Lexeme::Kind::text) {
        adopt(node, literal(next.text));
        continue;
      }
      if (next.kind == Lexeme::Kind::statement_start && sees(closers)) return node;
      adopt(node, next.kind == Lexeme::Kind::statement_start ? statement() : tuple_or(&Parser::expression));
      expect_tag_end();
    }
  }

  Node body(std::string_view closer) {
    expect_tag_end();
    const int loops = std::exchange(open_loops_, 0);
    Node node = block({closer});
    open_loops_ = loops;
    take();
    return node;
  }

  Node statement() {
    if (skip("if")) return branch();
    if (skip("for")) return for_loop();
    if (skip("set")) return assignment();
    if (skip("macro")) return macro();
    if (skip("generation")) return make(Kind::capture, body("endgeneration"));
    if (open_loops_ > 0 && skip("break")) return make(Kind::break_loop);
    if (open_loops_ > 0 && skip("continue")) return make(Kind::continue_loop);
    expected("if, for, set or macro");
  }

  Node branch() {
    Node node = make(Kind::branch);
    do {
      adopt(node, expression());
      expect_tag_end();
      adopt(node, block({"endif", "elif", "else"}));
    } while (skip("elif"));
    if (skip("else")) {
      expect_tag_end();
      adopt(node, literal(Value::boolean(true)));
      adopt(node, block({"endif"}));
    }
    take();
    return node;
  }

  Node for_loop() {
    Node node = make(Kind::for_loop, tuple_or(&Parser::target));
    expect("in");
    adopt(node, tuple_or(&Parser::disjunction));
    adopt(node, skip("if") ? expression() : literal(Value::boolean(true)));
    expect_tag_end();
    ++open_loops_;
    adopt(node, block({"endfor", "else"}));
    --open_loops_;
    adopt(node, take().text == "else" ? body("endfor") : make(Kind::block));
    return node;
  }

  Node target() {
    const Nesting nesting(*this);
    if (skip("(")) {
      Node node = tuple_or(&Parser::target);
      expect(")");
      return node;
    }
    Node node = named(make(Kind::variable), name());
    if (!skip(".")) return node;
    return named(make(Kind::attribute, std::move(node)), name());
  }

  Node assignment() {
    Node node = make(Kind::assignment, tuple_or(&Parser::target));
    adopt(node, skip("=") ? tuple_or(&Parser::expression) : make(Kind::capture, body("endset")));
    return node;
  }

  Node macro() {
    Node declaration = named(make(Kind::macro), name());
    Node definition = declaration;
    std::vector<Node> parameters;
    expect("(");
    separated(")", [&] {
      const std::string& parameter = name();
      parameters.push_back(named(make(Kind::keyword, skip("=") ? expression() : literal({})), parameter));
    });
    adopt(definition, body("endmacro"));
    for (Node& parameter : parameters) adopt(definition, std::move(parameter));
    declaration.value = Value::macro(std::ssize(program_.macros));
    program_.macros.push_back(std::move(definition));
    return declaration;
  }

  template <typename ReadItem>
  void separated(std::string_view closer, const ReadItem& read_item) {
    while (!skip(closer)) {
      read_item();
      if (!sees({closer})) expect(",");
    }
  }

  Node tuple_or(Node (Parser::*item)()) {
    Node first = (this->*item)();
    if (!sees({","})) return first;
    Node node = make(Kind::tuple, std::move(first));
    while (skip(",") && !sees({")"})) adopt(node, (this->*item)());
    return node;
  }

  Node expression() {
    const Nesting nesting(*this);
    Node node = disjunction();
    while (skip("if")) {
      Node condition = disjunction();
      node = make(Kind::conditional, std::move(condition), std::move(node), skip("else") ? expression() : literal({}));
    }
    return node;
  }

  Node disjunction() {
    Node node = conjunction();
    while (skip("or")) node = make(Kind::logical_or, std::move(node), conjunction());
    return node;
  }

  Node conjunction() {
    Node node = negation();
    while (skip("and")) node = make(Kind::logical_and, std::move(node), negation());
    return node;
  }

  Node negation() {
    if (!skip("not")) return comparison();
    const Nesting nesting(*this);
    return make(Kind::logical_not, negation());
  }

  bool sees_comparison() const {
    return sees({"==", "!=", "<", "<=", ">", ">=", "in"}) || (sees({"not"}) && sees({"in"}, 1));
  }

  Node comparison() {
    Node left = sum();
    if (!sees_comparison()) return left;
    const bool negated = skip("not");
    const std::string& operation = take().text;
    const size_t right_start = position_;
    Node node = named(make(Kind::binary, std::move(left), sum()), operation);
    if (negated) node = make(Kind::logical_not, std::move(node));
    if (!sees_comparison()) return node;
    // a < b < c means a < b and b < c, so b is read again.
    reread_ += position_ - right_start;
    if (reread_ > lexemes_.size()) refuse("chained comparisons nest too deeply");
    const Nesting nesting(*this);
    position_ = right_start;
    return make(Kind::logical_and, std::move(node), comparison());
  }

  Node chain(Words operators, Node (Parser::*operand)()) {
    Node node = (this->*operand)();
    while (sees(operators)) {
      const std::string& operation = take().text;
      node = named(make(Kind::binary, std::move(node), (this->*operand)()), operation);
    }
    return node;
  }
  Node sum() { return chain({"+", "-"}, &Parser::concatenation); }
  Node concatenation() { return chain({"~"}, &Parser::product); }
  Node product() { return chain({"*", "/", "//", "%"}, &Parser::power); }
  Node power() { return chain({"**"}, &Parser::filtered); }

  Node filtered() {
    Node node = signed_operand();
    while (true) {
      if (skip("|")) {
        node = named(make(Kind::filter, std::move(node)), name());
        if (skip("(")) arguments(node);
      } else if (skip("is")) {
        node = test(std::move(node));
      } else {
        return node;
      }
    }
  }

  Node test(Node subject) {
    const bool negated = skip("not");
    Node node = named(make(Kind::test, std::move(subject)), name());
    const bool has_argument =
        peek().kind == Lexeme::Kind::name || peek().kind == Lexeme::Kind::literal || sees({"[", "{"});
    if (skip("(")) {
      arguments(node);
    } else if (has_argument && !sees({"else", "or", "and", "if"})) {
      adopt(node, postfix(primary()));
    }
    if (!negated) return node;
    return make(Kind::logical_not, std::move(node));
  }

  Node signed_operand() {
    if (!sees({"-", "+"})) return postfix(primary());
    const Nesting nesting(*this);
    const std::string& sign = take().text;
    return named(make(Kind::binary, literal(Value::integer(0)), signed_operand()), sign);
  }

  void arguments(Node& call) {
    separated(")", [&] {
      if (!sees({"="}, 1)) {
        adopt(call, expression());
        return;
      }
      const std::string& keyword = name();
      take();
      adopt(call, named(make(Kind::keyword, expression()), keyword));
    });
  }

  Node postfix(Node node) {
    while (true) {
      if (skip("[")) {
        node = subscript(std::move(node));
      } else if (skip("(")) {
        if (node.kind == Kind::attribute) {
          node.kind = Kind::method;
        } else if (node.kind == Kind::variable) {
          node = make(Kind::call, std::move(node));
        } else {
          refuse("only a name or a method can be called");
        }
        arguments(node);
      } else if (!skip(".")) {
        return node;
      } else if (peek().kind == Lexeme::Kind::literal) {
        node = make(Kind::subscript, std::move(node), literal(take().value));
      } else {
        node = named(make(Kind::attribute, std::move(node)), name());
      }
    }
  }

  Node subscript(Node object) {
    Node node = make(Kind::subscript, std::move(object), sees({":"}) ? literal(Value::none()) : expression());
    if (sees({":"})) {
      node.kind = Kind::slice;
      for (int bound = 0; bound < 2; ++bound) {
        adopt(node, skip(":") && !sees({":", "]"}) ? expression() : literal(Value::none()));
      }
    }
    expect("]");
    return node;
  }

  Node primary() {
    if (peek().value.is_string()) {
      std::string text;
      while (peek().value.is_string()) text += take().value.as_string();
      return literal(std::move(text));
    }
    if (peek().kind == Lexeme::Kind::literal) return literal(take().value);
    if (skip("true") || skip("True")) return literal(Value::boolean(true));
    if (skip("false") || skip("False")) return literal(Value::boolean(false));
    if (skip("none") || skip("None")) return literal(Value::none());
    if (peek().kind == Lexeme::Kind::name) return named(make(Kind::variable), name());
    Node node = make(Kind::tuple);
    if (skip("(")) {
      if (!sees({")"})) node = tuple_or(&Parser::expression);
      expect(")");
    } else if (skip("[")) {
      node.kind = Kind::list;
      separated("]", [&] { adopt(node, expression()); });
    } else if (skip("{")) {
      node.kind = Kind::dictionary;
      separated("}", [&] {
        adopt(node, expression());
        expect(":");
        adopt(node, expression());
      });
    } else {
      expected("an expression");
    }
    return node;
  }

  std::vector<Lexeme> lexemes_;
  size_t position_ = 0;
  size_t reread_ = 0;
  int nesting_ = 0;
  int open_loops_ = 0;
  std::unordered_map<std::string, int> symbols_;
  Program program_;
};

}  // namespace

Program parse(std::string_view source) {
  if (source.size() > max_source_bytes) fail("the template is longer than {} bytes", max_source_bytes);
  return Parser(source).run();
}

}  // namespace pergola::jinja

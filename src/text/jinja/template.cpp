#include "text/jinja/template.h"

#include <algorithm>
#include <span>

#include "text/jinja/builtins.h"
#include "text/jinja/syntax.h"

namespace pergola::jinja {
namespace {

using Kind = Node::Kind;

constexpr int max_depth = 400;
constexpr int loop_symbol = 0;

size_t weight_of(const Dictionary& variables) {
  size_t weight = 0;
  for (const auto& entry : variables) weight += entry.second.weight();
  return weight;
}

class Interpreter {
 public:
  Interpreter(const Program& program, const Dictionary& variables) : program_(program), budget_(weight_of(variables)) {
    globals_.reserve(program.symbols.size());
    for (const std::string& name : program.symbols) {
      const Value* value = variables.find(name);
      globals_.push_back(value != nullptr ? *value : Value());
    }
  }

  std::string run() {
    try {
      execute(program_.body);
    } catch (const RaisedError&) {
      throw;
    } catch (const Error& error) {
      fail("line {}: {}", line_, error.what());
    }
    return std::move(output_);
  }

 private:
  enum class Flow : uint8_t { onward, break_loop, continue_loop };

  // One node's turn.
  class Visit {
   public:
    Visit(Interpreter& interpreter, const Node& node) : depth_(interpreter.depth_) {
      interpreter.line_ = node.line;
      interpreter.budget_.step();
      if (++depth_ > max_depth) fail("the template nests too deeply");
    }
    Visit(const Visit&) = delete;
    Visit& operator=(const Visit&) = delete;
    ~Visit() { --depth_; }

   private:
    int& depth_;
  };

  // What is set in a loop's round, a macro or a captured block is gone after it.
  class Scope {
   public:
    explicit Scope(Interpreter& interpreter) : interpreter_(interpreter), size_(interpreter.locals_.size()) {
      ++interpreter_.open_scopes_;
    }
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope() {
      interpreter_.locals_.resize(size_);
      --interpreter_.open_scopes_;
    }

   private:
    Interpreter& interpreter_;
    size_t size_;
  };

  const Value& look_up(int symbol) {
    budget_.step((locals_.size() - macro_base_) / 16);
    for (size_t index = locals_.size(); index > macro_base_; --index) {
      if (locals_[index - 1].first == symbol) return locals_[index - 1].second;
    }
    return globals_[symbol];
  }

  void bind(int symbol, Value value) {
    if (open_scopes_ == 0) {
      globals_[symbol] = std::move(value);
    } else {
      locals_.emplace_back(symbol, std::move(value));
    }
  }

  void assign(const Node& target, Value value) {
    if (target.kind == Kind::variable) {
      bind(target.symbol, std::move(value));
    } else if (target.kind == Kind::attribute) {
      look_up(target.children[0].symbol).assign(target.name, std::move(value));
    } else {
      const Value::List& items = value.as_list();
      if (items.size() != target.children.size())
        fail("cannot unpack {} values into {}", items.size(), target.children.size());
      budget_.step(items.size());
      for (size_t index = 0; index < items.size(); ++index) assign(target.children[index], items[index]);
    }
  }

  void print(const Value& value) {
    budget_.read(value.weight());
    budget_.check_length(output_.size() + value.weight());
    append_text(output_, value);
  }

  Flow execute(const Node& node) {
    const Visit visit(*this, node);
    const auto& children = node.children;
    switch (node.kind) {
      case Kind::block:
        for (const Node& child : children) {
          if (const Flow flow = execute(child); flow != Flow::onward) return flow;
        }
        break;
      case Kind::branch:
        for (size_t index = 0; index < children.size(); index += 2) {
          if (evaluate(children[index]).truthy()) return execute(children[index + 1]);
        }
        break;
      case Kind::for_loop:
        run_loop(node);
        break;
      case Kind::assignment:
        assign(children[0], evaluate(children[1]));
        break;
      case Kind::macro:
        bind(node.symbol, node.value);
        break;
      case Kind::break_loop:
        return Flow::break_loop;
      case Kind::continue_loop:
        return Flow::continue_loop;
      default:
        print(evaluate(node));
    }
    return Flow::onward;
  }

  void run_loop(const Node& node) {
    const Node& target = node.children[0];
    const Node& condition = node.children[2];
    Value items = items_of(evaluate(node.children[1]), budget_);
    if (condition.kind != Kind::literal || !condition.value.truthy()) {
      Value::List kept;
      for (const Value& item : items.as_list()) {
        const Scope scope(*this);
        assign(target, item);
        if (evaluate(condition).truthy()) kept.push_back(item);
      }
      items = std::move(kept);
    }
    for (int64_t index = 0; index < std::ssize(items.as_list()); ++index) {
      const Scope scope(*this);
      bind(loop_symbol, Value::loop(items, index));
      assign(target, items.as_list()[index]);
      if (execute(node.children[3]) == Flow::break_loop) break;
    }
    if (items.as_list().empty()) {
      const Scope scope(*this);
      execute(node.children[4]);
    }
  }

  Value capture(const Node& block) {
    const Scope scope(*this);
    std::string outer = std::exchange(output_, {});
    execute(block);
    return std::exchange(output_, std::move(outer));
  }

  Value call_macro(const Node& macro, const Arguments& arguments) {
    const auto parameters = std::span(macro.children).subspan(1);
    budget_.step(parameters.size());
    const Scope scope(*this);
    const size_t outer_base = std::exchange(macro_base_, locals_.size());
    size_t used = 0;
    for (size_t index = 0; index < parameters.size(); ++index) {
      const Node& parameter = parameters[index];
      const bool given = index < arguments.positional.size() || arguments.named.find(parameter.name) != nullptr;
      bind(parameter.symbol, given ? arguments.get(index, parameter.name) : evaluate(parameter.children[0]));
      used += given ? 1 : 0;
    }
    if (used != arguments.positional.size() + arguments.named.size()) fail("too many arguments for '{}'", macro.name);
    Value result = capture(macro.children[0]);
    macro_base_ = outer_base;
    return result;
  }

  Value invoke(const Node& node) {
    const Value subject = evaluate(node.children[0]);
    Arguments arguments;
    for (const Node& argument : std::span(node.children).subspan(1)) {
      if (argument.kind == Kind::keyword) {
        budget_.read(argument.name.size());
        arguments.named.set(argument.name, evaluate(argument.children[0]));
      } else {
        arguments.positional.push_back(evaluate(argument));
      }
    }
    if (node.kind == Kind::test) return Value::boolean(apply_test(node.name, subject, arguments.get(0), budget_));
    if (node.kind == Kind::filter) return apply_filter(node.name, subject, arguments, budget_);
    if (node.kind == Kind::method) return call_method(node.name, subject, arguments, budget_);
    if (subject.is(Value::Kind::macro)) return call_macro(program_.macros[subject.as_integer()], arguments);
    return call_function(node.children[0].name, arguments, budget_);
  }

  // The nodes that need all their children's values.
  Value combine(const Node& node) {
    Value::List values;
    values.reserve(node.children.size());
    for (const Node& child : node.children) values.push_back(evaluate(child));
    if (node.kind == Kind::subscript) return element(values[0], values[1], budget_);
    if (node.kind == Kind::slice) return slice(values[0], values[1], values[2], values[3], budget_);
    if (node.kind == Kind::list) return values;
    if (node.kind == Kind::tuple) return {std::move(values), Value::Kind::tuple};
    Dictionary entries;
    for (size_t index = 0; index < values.size(); index += 2) {
      budget_.read(values[index].weight());
      entries.set(values[index].as_string(), values[index + 1]);
    }
    return entries;
  }

  Value evaluate(const Node& node) {
    const Visit visit(*this, node);
    const auto& children = node.children;
    switch (node.kind) {
      case Kind::literal:
        return node.value;
      case Kind::variable:
        return look_up(node.symbol);
      case Kind::attribute:
        budget_.read(node.name.size());
        return attribute(evaluate(children[0]), node.name);
      case Kind::logical_not:
        return Value::boolean(!evaluate(children[0]).truthy());
      case Kind::logical_and:
      case Kind::logical_or: {
        Value left = evaluate(children[0]);
        if (left.truthy() == (node.kind == Kind::logical_or)) return left;
        return evaluate(children[1]);
      }
      case Kind::binary: {
        const Value left = evaluate(children[0]);
        return apply_operator(node.name, left, evaluate(children[1]), budget_);
      }
      case Kind::conditional:
        return evaluate(children[evaluate(children[0]).truthy() ? 1 : 2]);
      case Kind::capture:
        return capture(children[0]);
      case Kind::call:
      case Kind::method:
      case Kind::filter:
      case Kind::test:
        return invoke(node);
      default:
        return combine(node);
    }
  }

  const Program& program_;
  Budget budget_;
  std::vector<Value> globals_;                 // By symbol.
  std::vector<std::pair<int, Value>> locals_;  // A symbol's last entry counts.
  size_t macro_base_ = 0;                      // A macro does not see its caller's locals.
  int open_scopes_ = 0;
  int depth_ = 0;
  int line_ = 0;
  std::string output_;
};

}  // namespace

Template::Template(std::string_view source) : program_(std::make_shared<Program>(parse(source))) {}

std::string Template::render(const Dictionary& variables) const { return Interpreter(*program_, variables).run(); }

}  // namespace pergola::jinja

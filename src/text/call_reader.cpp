#include "text/call_reader.h"

#include <algorithm>

#include "core/strings.h"

namespace pergola {
namespace {

using Kind = ReplyEvent::Kind;

constexpr std::string_view space = " \t\r\n";
constexpr size_t npos = std::string_view::npos;
// These bound what is read again while a tag is still in doubt.
constexpr size_t longest_gap = 64;
constexpr size_t longest_name = 256;

}  // namespace

void append_event(std::vector<ReplyEvent>& events, Kind kind, std::string_view text, int call) {
  if (text.empty()) return;
  if (!events.empty() && events.back().kind == kind && events.back().call == call) {
    events.back().text += text;
  } else {
    events.push_back({.kind = kind, .text = std::string(text), .call = call});
  }
}

// Matches a row of tags, with any spacing between them, against text that may not be all there yet.
class CallReader::Cursor {
 public:
  Cursor(std::string_view text, bool last) : rest_(text), last_(last) {}

  Cursor& then(std::string_view tag) {
    if (!skip_gap()) return *this;
    if (rest_.starts_with(tag)) {
      rest_.remove_prefix(tag.size());
    } else {
      stop(tag.starts_with(rest_));
    }
    return *this;
  }

  Cursor& name_before(char closer, std::string_view& name) {
    if (!matched()) return *this;
    const std::string_view window = rest_.substr(0, longest_name);
    const size_t end = window.find_first_of(std::string{closer, '\n', '<', '\\'});
    if (end == npos || window[end] != closer) {
      stop(end == npos && window.size() < longest_name);
      return *this;
    }
    name = trim(window.substr(0, end));
    if (name.size() > 2 && name.starts_with('"') && name.ends_with('"')) name = name.substr(1, name.size() - 2);
    rest_.remove_prefix(end + 1);
    if (name.empty()) stop(false);
    return *this;
  }

  Cursor& then_end() {
    if (skip_gap() && !(rest_.empty() && last_)) stop(rest_.empty());
    return *this;
  }

  void require(bool condition) {
    if (!condition) stop(false);
  }

  Cursor or_else(const Cursor& other) const { return other.outcome_ < outcome_ ? other : *this; }

  bool matched() const { return outcome_ == Outcome::matched; }
  bool in_doubt() const { return outcome_ == Outcome::in_doubt; }
  std::string_view rest() const { return rest_; }

 private:
  enum class Outcome : uint8_t { matched, in_doubt, failed };

  bool skip_gap() {
    if (!matched()) return false;
    rest_.remove_prefix(std::min({rest_.substr(0, longest_gap).find_first_not_of(space), rest_.size(), longest_gap}));
    return true;
  }
  void stop(bool may_go_on) { outcome_ = may_go_on && !last_ ? Outcome::in_doubt : Outcome::failed; }

  std::string_view rest_;
  bool last_;
  Outcome outcome_ = Outcome::matched;
};

CallReader::Status CallReader::read(std::string_view& text, bool last, std::vector<ReplyEvent>& events) {
  last_ = last;
  events_ = &events;
  for (bool progress = true; progress && status_ == Status::open;) {
    switch (state_) {
      case State::header:
        progress = read_header(text);
        break;
      case State::whole_json:
        progress = read_whole_json(text);
        break;
      case State::body:
        progress = read_body(text);
        break;
      case State::value_start:
        progress = !text.empty();
        if (framed_ && text.starts_with('\n')) text.remove_prefix(1);
        if (progress) state_ = State::value;
        break;
      case State::value:
        progress = read_value(text);
        break;
      case State::json_arguments:
        progress = read_json_arguments(text);
        break;
      default:
        progress = read_closing(text);
    }
  }
  return status_;
}

void CallReader::abandon(std::string_view rest, std::vector<ReplyEvent>& events) {
  if (state_ != State::value) return;
  events_ = &events;
  add_to_value(rest);
  if (streaming_) return;
  emit_key();
  emit(value_);
}

bool CallReader::conclude(Status status) {
  status_ = status;
  if (status == Status::finished) events_->push_back({.kind = Kind::call_end, .call = index_});
  return true;
}

void CallReader::announce(std::string_view name) {
  tool_ = tools_->find(name);
  events_->push_back({.kind = Kind::call_start, .text = std::string(name), .call = index_});
}

void CallReader::emit(std::string_view arguments) { append_event(*events_, Kind::call_arguments, arguments, index_); }

void CallReader::emit_key() {
  emit(std::exchange(has_arguments_, true) ? ", " : "{");
  emit(to_json(parameter_.name));
  emit(": ");
}

bool CallReader::read_header(std::string_view& text) {
  std::string_view name;
  const Cursor xml = Cursor(text, last_).then("<function=").name_before('>', name);
  const Cursor brace = Cursor(text, last_).then("{");
  Cursor json = brace;
  json.then("\"name\"").then(":").then("\"").name_before('"', name).then(",").then("\"arguments\"").then(":").then("{");
  if (xml.in_doubt() || json.in_doubt()) return false;
  if (xml.matched()) {
    announce(name);
    text = xml.rest();
    state_ = State::body;
  } else if (json.matched()) {
    announce(name);
    text.remove_prefix(text.size() - json.rest().size() - 1);
    state_ = State::json_arguments;
  } else if (brace.matched()) {
    state_ = State::whole_json;
  } else {
    conclude(Status::not_a_call);
  }
  return true;
}

// JSON in an unusual order cannot be given out before it is whole.
bool CallReader::read_whole_json(std::string_view& text) {
  scanned_ += scanner_.copy(text.substr(scanned_), value_);
  if (!scanner_.closed()) return last_ && conclude(Status::not_a_call);
  const Value call = parse_json(value_);
  Value arguments = call[call["parameters"].is_defined() ? "parameters" : "arguments"];
  if (arguments.is_string()) {
    arguments = parse_json(arguments.as_string());
  } else if (!arguments.truthy()) {
    arguments = Dictionary();
  }
  if (!call["name"].is_string() || !call["name"].truthy() || !arguments.is_dictionary()) {
    return conclude(Status::not_a_call);
  }
  announce(call["name"].as_string());
  emit(to_json(arguments));
  text.remove_prefix(scanned_);
  state_ = State::closing;
  return true;
}

bool CallReader::read_body(std::string_view& text) {
  std::string_view name;
  const Cursor parameter = Cursor(text, last_).then("<parameter=").name_before('>', name);
  const Cursor function_end = Cursor(text, last_).then("</function>");
  const Cursor call_end = Cursor(text, last_).then(call_close_tag);
  const Cursor json = Cursor(text, last_).then("{");
  if (text.empty() || parameter.in_doubt() || function_end.in_doubt() || call_end.in_doubt()) return false;

  if (parameter.matched()) {
    const Parameter* declared = tool_ != nullptr ? tool_->find(name) : nullptr;
    parameter_ = {.name = std::string(name)};
    if (declared != nullptr) parameter_.types = declared->types;
    parameter_.required = declared != nullptr && declared->required;
    text = parameter.rest();
    quotes_tags_ = false;
    state_ = State::value_start;
  } else if (function_end.matched() || call_end.matched()) {
    emit(has_arguments_ ? "}" : "{}");
    if (function_end.matched()) text = function_end.rest();
    state_ = State::closing;
  } else if (json.matched() && !has_arguments_ && stray_.empty()) {
    text.remove_prefix(text.size() - json.rest().size() - 1);
    state_ = State::json_arguments;
  } else {
    stray_ += text[0];
    text.remove_prefix(1);
  }
  return true;
}

// A value may quote the closing tag, so that counts only where the call's next tag follows it. A value that quotes
// opening tags may hold whole calls, and ends only where this call plainly goes on or is over.
CallReader::Cursor CallReader::value_end(std::string_view text) const {
  const Cursor closer = Cursor(text, last_).then("</parameter>");
  std::string_view name;
  Cursor next = Cursor(closer).then("<parameter=").name_before('>', name);
  if (quotes_tags_ && next.matched()) {
    next.require(tool_ == nullptr ||
                 (tool_->find(name) != nullptr && name != parameter_.name && !written_.contains(std::string(name))));
  }
  const auto ends_call = [](Cursor cursor) {
    cursor.then("</function>").then(call_close_tag);
    return Cursor(cursor).then(call_open_tag).or_else(Cursor(cursor).then_end());
  };
  if (quotes_tags_) return next.or_else(ends_call(closer));
  return next.or_else(Cursor(closer).then("</function>"))
      .or_else(Cursor(closer).then(call_close_tag))
      .or_else(ends_call(Cursor(text, last_)));
}

bool CallReader::read_value(std::string_view& text) {
  size_t length = text.size();
  for (size_t tag = text.find('<'); tag != npos; tag = text.find('<', tag + 1)) {
    const Cursor end = value_end(text.substr(tag));
    if (end.matched()) {
      add_to_value(text.substr(0, framed_ && text.substr(0, tag).ends_with('\n') ? tag - 1 : tag));
      end_value();
      text.remove_prefix(tag);
      if (const Cursor closer = Cursor(text, last_).then("</parameter>"); closer.matched()) text = closer.rest();
      state_ = State::body;
      return true;
    }
    const Cursor opener = Cursor(text.substr(tag), last_).then("<function=");
    quotes_tags_ = quotes_tags_ || opener.matched();
    if (end.in_doubt() || opener.in_doubt()) {
      length = tag;
      break;
    }
  }
  if (framed_ && text.substr(0, length).ends_with('\n')) --length;
  add_to_value(text.substr(0, length));
  text.remove_prefix(length);
  return false;
}

// Strings go out as they come. Other values wait until they are whole, since one that proves not to be JSON has to
// become a string.
void CallReader::add_to_value(std::string_view text) {
  value_ += text;
  if (!streaming_) {
    if (!parameter_.types.makes_string_of(value_) || written_.contains(parameter_.name)) return;
    streaming_ = true;
    emit_key();
    emit("\"");
    text = value_;
  }
  std::string escaped;
  append_json_escaped(escaped, text);
  emit(escaped);
}

void CallReader::end_value() {
  std::string value = std::exchange(value_, {});
  const auto earlier = written_.find(parameter_.name);
  const bool is_blank = !parameter_.types.string && trim(value).empty();
  if (std::exchange(streaming_, false)) {
    emit("\"");
  } else if ((is_blank && !parameter_.required) || (earlier != written_.end() && earlier->second == value)) {
    return;
  } else {
    emit_key();
    emit(is_blank && parameter_.types.null ? "null" : parameter_.types.to_json(value));
  }
  written_[parameter_.name] = std::move(value);
}

bool CallReader::read_json_arguments(std::string_view& text) {
  const size_t given = value_.size();
  text.remove_prefix(scanner_.copy(text, value_));
  emit(std::string_view(value_).substr(given));
  if (!scanner_.closed()) return false;
  if (!parse_json(value_).is_dictionary()) return conclude(Status::broken);
  state_ = State::closing;
  return true;
}

// The arguments are whole, so the call stands even if its closing tags are missing.
bool CallReader::read_closing(std::string_view& text) {
  for (const std::string_view tag : std::initializer_list<std::string_view>{"}", "</function>", call_close_tag}) {
    const Cursor cursor = Cursor(text, last_).then(tag);
    if (cursor.in_doubt()) return false;
    if (!cursor.matched()) continue;
    text = cursor.rest();
    if (tag != call_close_tag) return true;
  }
  return conclude(Status::finished);
}

}  // namespace pergola

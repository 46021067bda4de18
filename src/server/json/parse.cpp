#include <fmt/format.h>

#include <charconv>
#include <nlohmann/json.hpp>
#include <unordered_map>

#include "core/error.h"
#include "server/json/field.h"
#include "text/utf8.h"

namespace pergola::server {
namespace {

// JavaScript clients that cut a tool's output in the middle of an emoji send half a surrogate pair. They resend it with
// every later turn, so refusing it would end the conversation.
void mend_lone_surrogates(std::string& text) {
  const auto surrogate_half = [&](size_t at) {  // 0 for the first of a pair, 1 for the second, else -1.
    unsigned unit = 0;
    if (at + 6 > text.size() || text[at] != '\\' || text[at + 1] != 'u') return -1;
    std::from_chars(&text[at + 2], &text[at + 6], unit, 16);
    return unit >= 0xD800 && unit < 0xE000 ? static_cast<int>(unit >= 0xDC00) : -1;
  };
  for (size_t at = text.find('\\'); at != std::string::npos; at = text.find('\\', at + 2)) {
    const int half = surrogate_half(at);
    if (half == 0 && surrogate_half(at + 6) == 1) {
      at += 6;
    } else if (half >= 0) {
      text.replace(at + 2, 4, "FFFD");
    }
  }
}

// The library's own builder searches an ordered object for each new key, copies its members whenever it grows, and has
// no limits.
class Builder {
 public:
  explicit Builder(std::string_view what) : what_(what) {}

  Json result;

  bool null() { return add(nullptr); }
  bool boolean(bool value) { return add(value); }
  bool number_integer(int64_t value) { return add(value); }
  bool number_unsigned(uint64_t value) { return add(value); }
  bool number_float(double value, const std::string& /*spelling*/) { return add(value); }
  bool string(std::string& value) { return add(std::move(value)); }
  static bool binary(Json::binary_t& /*value*/) { return false; }
  bool start_object(size_t /*size*/) { return open(); }
  bool start_array(size_t /*size*/) { return open(); }

  bool key(std::string& name) {
    open_.back().keys.push_back(std::move(name));
    return true;
  }

  bool end_array() {
    Json list = std::move(open_.back().values);
    open_.pop_back();
    return add(std::move(list));
  }

  bool end_object() {
    auto& [keys, values] = open_.back();
    Json::object_t members;
    members.reserve(keys.size());
    std::unordered_map<std::string_view, Json*> seen;
    for (size_t i = 0; i < keys.size(); ++i) {
      Json*& place = seen[keys[i]];
      if (place == nullptr) place = &members.emplace_back(keys[i], nullptr).second;
      *place = std::move(values[i]);
    }
    open_.pop_back();
    return add(std::move(members));
  }

  bool parse_error(size_t /*offset*/, const std::string& /*token*/, const Json::exception& error) {
    // The library's message goes on to quote the input, which may be megabytes of someone's prompt.
    std::string_view reason = error.what();
    reason = reason.substr(reason.find("] ") + 2);
    refuse(fmt::format("is not valid JSON: {}", reason.substr(0, std::min<size_t>(reason.find("; last read"), 200))));
  }

  [[noreturn]] void refuse(std::string_view reason) const {
    throw RequestError("", fmt::format("{} {}", what_, reason));
  }

 private:
  struct Container {
    std::vector<std::string> keys;
    Json::array_t values;
  };

  bool open() {
    if (open_.size() == max_json_depth) refuse(fmt::format("is nested more than {} levels deep", max_json_depth));
    open_.emplace_back();
    return true;
  }

  bool add(Json value) {
    if (++value_count_ > max_json_values) refuse(fmt::format("has more than {} values", max_json_values));
    (open_.empty() ? result : open_.back().values.emplace_back()) = std::move(value);
    return true;
  }

  std::string_view what_;
  std::vector<Container> open_;
  size_t value_count_ = 0;
};

}  // namespace

Json parse_object(std::string text, std::string_view what) {
  Builder builder(what);
  if (!is_valid_utf8(text)) builder.refuse("is not UTF-8, as JSON must be");
  mend_lone_surrogates(text);
  Json::sax_parse(text, &builder);
  if (!builder.result.is_object()) builder.refuse("must be a JSON object");
  return std::move(builder.result);
}

}  // namespace pergola::server

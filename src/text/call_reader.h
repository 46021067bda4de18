#pragma once

#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "text/reply_parser.h"
#include "text/tool_set.h"

namespace pergola {

inline constexpr std::string_view call_open_tag = "<tool_call>";
inline constexpr std::string_view call_close_tag = "</tool_call>";

// Text joins the last event if that is of the same kind. Empty text is no event.
void append_event(std::vector<ReplyEvent>& events, ReplyEvent::Kind kind, std::string_view text, int call = 0);

// Reads one tool call, in XML or JSON, from just after its opening tag. What it decides never depends on how the text
// was cut into pieces.
class CallReader {
 public:
  enum class Status : uint8_t {
    open,
    finished,
    not_a_call,  // Nothing was taken and no event given.
    broken,      // The call was announced, but its arguments are no JSON.
  };

  CallReader(const ReplyFormat& format, int index)
      : tools_(format.tools.get()), framed_(format.call_syntax != CallSyntax::bare_xml), index_(index) {}

  // Takes what it can from the front of `text`; the rest must be offered again, with whatever follows it. `last` says
  // that nothing follows, because the model ended its turn.
  Status read(std::string_view& text, bool last, std::vector<ReplyEvent>& events);
  // Gives out what is still held of a call that will not be finished.
  void abandon(std::string_view rest, std::vector<ReplyEvent>& events);

  bool announced() const { return state_ != State::header && state_ != State::whole_json; }
  const Tool* tool() const { return tool_; }  // Null for one that was not declared.
  // What stood in the call and was no part of it.
  const std::string& stray_text() const { return stray_; }

 private:
  enum class State : uint8_t { header, whole_json, body, value_start, value, json_arguments, closing };
  class Cursor;

  // Each returns whether it made progress.
  bool read_header(std::string_view& text);
  bool read_whole_json(std::string_view& text);
  bool read_body(std::string_view& text);
  bool read_value(std::string_view& text);
  bool read_json_arguments(std::string_view& text);
  bool read_closing(std::string_view& text);

  Cursor value_end(std::string_view text) const;
  void announce(std::string_view name);
  void emit(std::string_view arguments);
  void emit_key();
  void add_to_value(std::string_view text);
  void end_value();
  bool conclude(Status status);

  const ToolSet* tools_;
  bool framed_;
  int index_;
  State state_ = State::header;
  Status status_ = Status::open;
  bool last_ = false;
  std::vector<ReplyEvent>* events_ = nullptr;  // During a call of read or abandon.

  const Tool* tool_ = nullptr;
  Parameter parameter_;
  std::string value_;
  bool streaming_ = false;
  bool quotes_tags_ = false;
  std::unordered_map<std::string, std::string> written_;  // The values given out, by parameter.
  bool has_arguments_ = false;
  JsonScanner scanner_;
  size_t scanned_ = 0;
  std::string stray_;
};

}  // namespace pergola

#include "text/reply_parser.h"

#include <algorithm>

#include "core/strings.h"
#include "text/call_reader.h"
#include "text/stop_filter.h"
#include "text/tokenizer.h"
#include "text/utf8.h"

namespace pergola {
namespace {

using Kind = ReplyEvent::Kind;
using Events = std::vector<ReplyEvent>;
constexpr size_t npos = std::string_view::npos;

// The length of the text before a call's opening tag, or before what may become one.
size_t length_before_call(std::string_view text, bool last) {
  for (size_t tag = text.find('<'); tag != npos; tag = text.find('<', tag + 1)) {
    const std::string_view start = text.substr(tag, call_open_tag.size());
    if (start == call_open_tag || (!last && call_open_tag.starts_with(start))) return tag;
  }
  return text.size();
}

}  // namespace

// Thinking and the answer are both prose with calls in it. The answer's calls go out at once. Calls in thinking are
// tentative: they count if the turn ends on them, and otherwise turn back into the text they were.
class ReplyParser::Implementation {
 public:
  Implementation(const Tokenizer& tokenizer, ReplyFormat format, std::vector<std::string> stop_strings)
      : tokenizer_(tokenizer),
        format_(std::move(format)),
        reads_calls_(format_.tools && format_.call_syntax != CallSyntax::none &&
                     format_.tool_choice.kind != ToolChoice::Kind::none),
        stops_(std::move(stop_strings)),
        thinking_(format_.thinking == ThinkingStart::inside) {}

  bool push(Token token, Events& events) {
    if (over()) return false;
    const bool first = !std::exchange(started_, true);
    const bool opens = first && format_.thinking == ThinkingStart::optional && token == format_.think_open;
    if (opens) thinking_ = true;
    if (first && thinking_ && !format_.separate_reasoning) {
      append_event(events, Kind::content, tokenizer_.piece(format_.think_open));
      if (!opens && format_.padded) append_event(events, Kind::content, "\n");
    }
    if (thinking_) ++reasoning_token_count_;

    const std::string_view piece = tokenizer_.piece(token);
    const bool hidden = tokenizer_.is_special(token) && (thinking_ || !stops_.is_stop_string(piece));
    if (!stops_.empty()) piece_sizes_.push_back(hidden ? 0 : piece.size());
    if (opens) {
      skips_newlines_ = trims();
    } else if (thinking_ && token == format_.think_close) {
      close_thinking(piece, events);
    } else if (!hidden) {
      add_bytes(piece);
      advance(false, events);
    }
    return !over();
  }

  void finish(bool cut_off, Events& events) {
    if (over()) return;
    pending_ += to_valid_utf8(std::exchange(unfinished_, {}));
    advance(!cut_off, events);
    if (thinking_ && !cut_off && ends_in_calls()) {
      for (ReplyEvent& event : tentative_events_) {
        if (event.call == 0 || format_.tool_choice.parallel) events.push_back(std::move(event));
      }
      finished_call_count_ = format_.tool_choice.parallel ? tentative_call_count_ : 1;
    } else if (call_ && call_->announced() && !thinking_) {
      call_->abandon(pending_, events);
      inside_call_ = true;
    } else if (!over()) {
      release_all(events);
      if (!thinking_) append_event(events, Kind::content, stops_.flush());
    }
    ended_ = true;
  }

  bool may_end() const {
    if (!thinking_) return true;
    if (tentative_text_.empty()) return false;
    Implementation trial = *this;
    Events ignored;
    trial.advance(true, ignored);
    return trial.ends_in_calls();
  }

  std::vector<Token> closing_tokens(std::string_view message) const {
    if (!thinking_) return {};
    std::string text(trim(message));
    if (!text.empty() && gap_.empty()) text.insert(0, "\n");
    if (format_.padded && (gap_.empty() || !text.empty())) text += '\n';
    std::vector<Token> tokens = tokenizer_.encode(text, Tokenizer::Markers::as_text);
    tokens.push_back(format_.think_close);
    for (const Token token : tokenizer_.encode(format_.padded ? "\n\n" : "")) tokens.push_back(token);
    return tokens;
  }

  int held_token_count() const {
    if (thinking_ || stops_.held_bytes() == 0) return 0;
    const size_t held = stops_.held_bytes() + gap_.size() + pending_.size() + unfinished_.size();
    int count = 0;
    size_t bytes = 0;
    for (auto size = piece_sizes_.rbegin(); size != piece_sizes_.rend() && bytes < held; ++size, ++count)
      bytes += *size;
    return count;
  }

  bool thinking() const { return thinking_; }
  int reasoning_token_count() const { return reasoning_token_count_; }
  int finished_call_count() const { return finished_call_count_; }
  bool inside_call() const { return inside_call_; }
  const std::optional<std::string>& matched_stop() const { return stops_.matched(); }

 private:
  bool over() const { return ended_ || stops_.matched(); }
  bool trims() const { return format_.padded && format_.separate_reasoning; }
  bool ends_in_calls() const { return tentative_call_count_ > 0 && !call_ && pending_.empty(); }

  void add_bytes(std::string_view bytes) {
    if (unfinished_.empty() && is_valid_utf8(bytes)) {
      pending_ += bytes;
      return;
    }
    unfinished_ += bytes;
    const size_t whole = unfinished_.size() - unfinished_character_bytes(unfinished_);
    pending_ += to_valid_utf8(std::string_view(unfinished_).substr(0, whole));
    unfinished_.erase(0, whole);
  }

  void advance(bool last, Events& events) {
    std::string_view text = pending_;
    while (!over() && (call_ ? read_call(text, last, events) : read_prose(text, last, events))) {
    }
    pending_.erase(0, pending_.size() - text.size());
  }

  // Returns whether a call starts.
  bool read_prose(std::string_view& text, bool last, Events& events) {
    const size_t length = reads_calls_ ? length_before_call(text, last) : text.size();
    add_prose(text.substr(0, length), events);
    text.remove_prefix(length);
    if (!text.starts_with(call_open_tag)) return false;
    text.remove_prefix(call_open_tag.size());
    call_.emplace(format_, thinking_ ? tentative_call_count_ : finished_call_count_);
    if (thinking_) {
      tentative_text_ += std::exchange(gap_, {});
      tentative_text_ += call_open_tag;
    }
    return true;
  }

  // Returns whether the call is over.
  bool read_call(std::string_view& text, bool last, Events& events) {
    using Status = CallReader::Status;
    const std::string_view before = text;
    if (thinking_) {
      const Status status = call_->read(text, last, tentative_events_);
      tentative_text_ += before.substr(0, before.size() - text.size());
      if (status == Status::open) return false;
      const ToolChoice& choice = format_.tool_choice;
      after_call_ = status == Status::finished && call_->tool() != nullptr && trim(call_->stray_text()).empty() &&
                    (choice.kind != ToolChoice::Kind::named || choice.name == call_->tool()->name);
      call_.reset();
      ++tentative_call_count_;
      if (!after_call_) release_tentative(events);
      return true;
    }

    if (!call_->announced() && !announce_call(text, last, events)) return !call_;
    const Status status = call_->read(text, last, events);
    if (status == Status::open) return false;
    inside_call_ = status == Status::broken;
    finished_call_count_ += inside_call_ ? 0 : 1;
    append_event(events, Kind::content, trim(call_->stray_text()));
    call_.reset();
    after_call_ = true;
    ended_ = inside_call_ || !format_.tool_choice.parallel;
    return true;
  }

  // What was held before the tag goes out first, and only the tag's sequel shows whether the newlines are padding.
  bool announce_call(std::string_view& text, bool last, Events& events) {
    Events first_events;
    if (call_->read(text, last, first_events) == CallReader::Status::not_a_call) {
      call_.reset();
      add_prose(call_open_tag, events);
      return false;
    }
    if (!call_->announced()) return false;
    gap_.clear();
    append_event(events, Kind::content, stops_.flush());
    std::ranges::move(first_events, std::back_inserter(events));
    return true;
  }

  void add_prose(std::string_view text, Events& events) {
    if (skips_newlines_) text.remove_prefix(std::min(text.find_first_not_of('\n'), text.size()));
    if (text.empty()) return;
    skips_newlines_ = false;
    if (after_call_ && trim(text).empty()) {
      gap_ += text;
      return;
    }
    release_tentative(events);
    after_call_ = false;
    const bool holds_newlines = thinking_ || (reads_calls_ && format_.call_syntax != CallSyntax::bare_xml);
    const size_t length = holds_newlines ? text.find_last_not_of('\n') + 1 : text.size();
    if (length > 0) {
      give(std::exchange(gap_, {}), events);
      give(text.substr(0, length), events);
    }
    gap_ += text.substr(length);
  }

  void give(std::string_view text, Events& events) {
    if (thinking_) {
      append_event(events, format_.separate_reasoning ? Kind::reasoning : Kind::content, text);
    } else {
      append_event(events, Kind::content, stops_.push(text));
    }
  }

  void release_tentative(Events& events) {
    if (tentative_text_.empty()) return;
    give(std::exchange(tentative_text_, {}), events);
    tentative_events_.clear();
    tentative_call_count_ = 0;
  }

  // Everything that is held is prose after all.
  void release_all(Events& events) {
    release_tentative(events);
    if (call_ && !thinking_) add_prose(call_open_tag, events);
    call_.reset();
    add_prose(std::exchange(pending_, {}), events);
    if (thinking_ ? !trims() : !after_call_) give(gap_, events);
    gap_.clear();
    after_call_ = false;
  }

  void close_thinking(std::string_view tag, Events& events) {
    pending_ += to_valid_utf8(std::exchange(unfinished_, {}));
    release_all(events);
    if (!format_.separate_reasoning) give(tag, events);
    thinking_ = false;
    skips_newlines_ = trims();
  }

  const Tokenizer& tokenizer_;
  ReplyFormat format_;
  bool reads_calls_;
  StopFilter stops_;
  bool thinking_;
  bool started_ = false;
  bool ended_ = false;
  bool inside_call_ = false;
  int reasoning_token_count_ = 0;
  int finished_call_count_ = 0;
  std::vector<size_t> piece_sizes_;

  // Held text, from the newest back: part of a character, part of a tag, and spacing that may prove to be padding.
  std::string unfinished_;
  std::string pending_;
  std::string gap_;
  bool skips_newlines_ = false;
  bool after_call_ = false;
  std::optional<CallReader> call_;

  std::string tentative_text_;
  Events tentative_events_;
  int tentative_call_count_ = 0;
};

ReplyParser::ReplyParser(const Tokenizer& tokenizer, ReplyFormat format, std::vector<std::string> stop_strings)
    : implementation_(std::make_unique<Implementation>(tokenizer, std::move(format), std::move(stop_strings))) {}
ReplyParser::ReplyParser(ReplyParser&&) noexcept = default;
ReplyParser& ReplyParser::operator=(ReplyParser&&) noexcept = default;
ReplyParser::~ReplyParser() = default;

bool ReplyParser::push(Token token, Events& events) { return implementation_->push(token, events); }
void ReplyParser::finish(bool cut_off, Events& events) { implementation_->finish(cut_off, events); }
bool ReplyParser::thinking() const { return implementation_->thinking(); }
bool ReplyParser::may_end() const { return implementation_->may_end(); }
std::vector<Token> ReplyParser::closing_tokens(std::string_view message) const {
  return implementation_->closing_tokens(message);
}
int ReplyParser::reasoning_token_count() const { return implementation_->reasoning_token_count(); }
int ReplyParser::finished_call_count() const { return implementation_->finished_call_count(); }
bool ReplyParser::inside_call() const { return implementation_->inside_call(); }
int ReplyParser::held_token_count() const { return implementation_->held_token_count(); }
const std::optional<std::string>& ReplyParser::matched_stop() const { return implementation_->matched_stop(); }

}  // namespace pergola

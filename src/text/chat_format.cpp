#include "text/chat_format.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "core/error.h"
#include "core/strings.h"
#include "formats/checkpoint.h"
#include "text/template_input.h"
#include "text/template_traits.h"
#include "text/tokenizer.h"
#include "text/tool_set.h"
#include "text/utf8.h"

namespace pergola {
namespace {

constexpr size_t npos = std::string::npos;

constexpr std::string_view plain_template =
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

jinja::Template parse_template(const std::string& source) {
  try {
    return jinja::Template(source);
  } catch (const Error& error) {
    fail("the chat template is not valid: {}", error.what());
  }
}

// The accepted effort nearest to the wanted one; of two, the higher.
std::string nearest_effort(const std::string& wanted, const std::vector<std::string>& accepted) {
  constexpr std::array<std::string_view, 6> scale = {"max", "xhigh", "high", "medium", "low", "minimal"};
  const auto place = [&](std::string_view effort) { return std::ranges::find(scale, effort) - scale.begin(); };
  if (place(wanted) == std::ssize(scale)) return wanted;
  return *std::ranges::min_element(accepted, {}, [&](const std::string& effort) {
    return std::pair(std::abs(place(effort) - place(wanted)), place(effort));
  });
}

// Marks turns while a prompt is tokenized.
class TurnTracker {
 public:
  // `tokens` ends with the turn's start marker, at `start`, and the tokens of `text`.
  void add(std::string_view text, bool holds_results, size_t start, const Tokenizer& tokenizer, Prompt& prompt) {
    using Kind = TurnBoundary::Kind;
    const auto mark = [&](size_t offset, Kind kind) {
      if (offset > 0) prompt.boundaries.push_back({static_cast<int>(offset), kind});
    };
    const bool ends_opening = !text.starts_with("system") && std::exchange(in_opening_, false);
    if (ends_opening) mark(start, Kind::system_end);

    constexpr std::string_view reply_header = "assistant\n";
    if (text.starts_with(reply_header)) {
      size_t offset = start + 1;
      for (size_t bytes = 0; offset < prompt.tokens.size(); ++offset) {
        bytes += tokenizer.piece(prompt.tokens[offset]).size();
        if (bytes > reply_header.size()) break;
      }
      mark(offset, std::exchange(after_user_, false) ? Kind::reply_after_user : Kind::reply);
      return;
    }
    if (!ends_opening) mark(start, Kind::message);
    after_user_ = after_user_ || (text.starts_with("user") && !holds_results);
  }

 private:
  bool in_opening_ = true;
  bool after_user_ = false;
};

}  // namespace

struct ChatFormat::Implementation {
  Implementation(const Tokenizer& model_tokenizer, const TextAssets& assets)
      : tokenizer(model_tokenizer),
        source(trim(assets.chat_template).empty() ? plain_template : assets.chat_template),
        chat_template(parse_template(source)),
        constants{{"bos_token", assets.bos_token}, {"eos_token", assets.eos_token}},
        traits(chat_template, constants, tokenizer) {}

  Dictionary settings(const Conversation& conversation) const {
    const Value given =
        conversation.template_variables.empty() ? Dictionary() : parse_json(conversation.template_variables);
    if (!given.is_dictionary())
      throw RequestError("chat_template_kwargs", "chat_template_kwargs must be a JSON object");
    const Value& given_effort = given["reasoning_effort"];
    const std::string effort =
        lower_case(trim(given_effort.is_string() ? given_effort.as_string() : conversation.effort));

    Dictionary variables = constants;
    for (const auto& [name, value] : given.as_dictionary()) {
      if (!value.is(Value::Kind::none) && name != "reasoning_effort") variables.set(name, value);
    }
    std::optional<bool> thinking = conversation.thinking;
    if (effort == "none" && (!thinking || given_effort.is_string())) thinking = false;
    // Templates ask `is false`, which "false" and 0 are not.
    if (const Value* value = variables.find("enable_thinking")) {
      thinking = value->truthy() && lower_case(to_text(*value)) != "false";
    }
    if (thinking) variables.set("enable_thinking", Value::boolean(*thinking));
    if (traits.capabilities.effort && !effort.empty() && effort != "none") {
      variables.set("reasoning_effort", to_valid_utf8(nearest_effort(effort, traits.efforts)));
    }
    return variables;
  }

  ReplyFormat reply_format(const Conversation& conversation, const TemplateInput& input,
                           const Dictionary& variables) const {
    ReplyFormat format{.padded = traits.pads_thinking, .tool_choice = conversation.tool_choice};
    if (traits.capabilities.thinking) {
      format.think_open = tokenizer.marker(think_open_marker).value_or(-1);
      format.think_close = tokenizer.marker(think_close_marker).value_or(-1);
    }
    if (!input.tools.empty()) {
      format.tools = std::make_shared<ToolSet>(input.tools);
      format.call_syntax =
          conversation.template_variables.empty() ? traits.call_syntax : probe_call_syntax(chat_template, variables);
      if (format.call_syntax == CallSyntax::none) format.call_syntax = CallSyntax::json;
    }
    const ToolChoice& choice = conversation.tool_choice;
    if (choice.kind == ToolChoice::Kind::required && !format.tools) {
      throw RequestError("tool_choice", "tool_choice requires a call, but there are no tools");
    }
    if (choice.kind == ToolChoice::Kind::named && (!format.tools || format.tools->find(choice.name) == nullptr)) {
      throw RequestError("tool_choice",
                         fmt::format("tool_choice names \"{}\", which is not among the tools", choice.name));
    }
    return format;
  }

  // Reads from the last turn's text whether thinking is open, and what there is of the answer.
  void find_reply_start(std::string_view text, ReplyFormat& format) const {
    const size_t turn = text.rfind(turn_start_marker);
    const std::string_view last_turn =
        text.substr(turn == npos ? text.size() - std::min<size_t>(text.size(), 32) : turn);
    const size_t open = last_turn.rfind(think_open_marker);
    format.thinking = ThinkingStart::never;
    if (!traits.capabilities.thinking) return;
    if (open != npos && last_turn.find(think_close_marker, open) == npos) {
      format.thinking = ThinkingStart::inside;
    } else if (open == npos && format.answer_prefix.empty()) {
      format.thinking = ThinkingStart::optional;
    }
  }

  void append_prefill(const TemplateInput::Prefill& prefill, std::string& text, ReplyFormat& format) const {
    if (format.thinking == ThinkingStart::optional && (!prefill.reasoning.empty() || !prefill.answer.empty())) {
      text.append(think_open_marker).append(format.padded ? "\n" : "");
      format.thinking = ThinkingStart::inside;
    }
    if (format.thinking == ThinkingStart::inside) {
      const bool closes = !prefill.answer.empty();
      text += closes && format.padded ? trim(prefill.reasoning) : prefill.reasoning;
      if (closes) text += format.padded ? "\n</think>\n\n" : "</think>";
    }
    text += prefill.answer;
    format.answer_prefix = prefill.answer;
    std::erase(format.answer_prefix, marker_breaker);
  }

  void tokenize(std::string_view text, const std::vector<Part>& images, Prompt& prompt) const {
    const std::optional<Token> turn_start = tokenizer.marker(turn_start_marker);
    const std::optional<Token> placeholder = traits.capabilities.images ? tokenizer.marker(image_marker) : std::nullopt;
    TurnTracker turns;
    bool starts_turn = false;
    prompt.text.reserve(text.size());
    while (true) {
      const auto match = tokenizer.find_marker(text);
      std::string segment(text.substr(0, match ? match->offset : npos));
      if (segment.find(marker_breaker) != npos) std::erase(segment, marker_breaker);
      const size_t start = prompt.tokens.size();
      const std::vector<Token> tokens = tokenizer.encode(segment, Tokenizer::Markers::as_text);
      prompt.tokens.insert(prompt.tokens.end(), tokens.begin(), tokens.end());
      prompt.text += segment;
      if (starts_turn) turns.add(segment, text.starts_with("user\n<tool_response>"), start - 1, tokenizer, prompt);
      if (!match) break;

      int copies = 1;
      if (match->token == placeholder && prompt.images.size() < images.size()) {
        const Part& image = images[prompt.images.size()];
        copies = image.image_token_count;
        prompt.images.push_back({image.image, static_cast<int>(prompt.tokens.size()), copies});
      }
      prompt.tokens.insert(prompt.tokens.end(), copies, match->token);
      prompt.text += text.substr(match->offset, match->length);
      starts_turn = match->token == turn_start;
      text.remove_prefix(match->offset + match->length);
    }
    if (prompt.images.size() != images.size()) throw RequestError("messages", "the chat template left an image out");
  }

  const Tokenizer& tokenizer;
  std::string source;
  jinja::Template chat_template;
  Dictionary constants;
  TemplateTraits traits;
};

ChatFormat::ChatFormat(const Tokenizer& tokenizer, const TextAssets& assets)
    : implementation_(std::make_unique<Implementation>(tokenizer, assets)) {}

ChatFormat::~ChatFormat() = default;

Prompt ChatFormat::build_prompt(const Conversation& conversation) const {
  const Implementation& self = *implementation_;
  TemplateInput input(conversation, self.traits, self.tokenizer);
  Dictionary variables = self.settings(conversation);
  Prompt prompt{.reply = self.reply_format(conversation, input, variables)};

  variables.set("messages", std::move(input.messages));
  variables.set("tools", input.shown_tools.empty() ? Value::none() : std::move(input.shown_tools));
  variables.set("add_generation_prompt", Value::boolean(conversation.add_generation_prompt || input.prefill));
  std::string text;
  try {
    text = TemplateInput::restore(self.chat_template.render(variables));
  } catch (const Error& error) {
    throw RequestError("messages",
                       to_valid_utf8(fmt::format("the chat template refused this request: {}", error.what())));
  }

  self.find_reply_start(text, prompt.reply);
  if (input.prefill) self.append_prefill(*input.prefill, text, prompt.reply);
  text += to_valid_utf8(conversation.response_prefix);
  if (prompt.reply.thinking != ThinkingStart::inside) prompt.reply.answer_prefix += conversation.response_prefix;
  self.find_reply_start(text, prompt.reply);
  self.tokenize(text, input.images, prompt);
  return prompt;
}

const std::string& ChatFormat::source() const { return implementation_->source; }

const ChatFormat::Capabilities& ChatFormat::capabilities() const { return implementation_->traits.capabilities; }

}  // namespace pergola

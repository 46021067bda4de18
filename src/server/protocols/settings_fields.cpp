#include <spdlog/spdlog.h>

#include <array>
#include <charconv>
#include <cmath>
#include <nlohmann/json.hpp>

#include "core/strings.h"
#include "server/protocols/request_fields.h"

namespace pergola::server {
namespace {

constexpr size_t max_strings = 1024;  // Of stops, bans or breakers: the engine's thread looks for each in every token.
constexpr size_t max_string_bytes = 1024;
constexpr size_t max_biases = 8192;

// Front ends send every sampler that they know; those at their neutral value ask for nothing.
void log_missing_samplers(const Field& body) {
  constexpr std::array<std::pair<std::string_view, double>, 14> neutral_values{{{"typical_p", 1},
                                                                                {"typical", 1},
                                                                                {"top_n_sigma", 0},
                                                                                {"nsigma", 0},
                                                                                {"mirostat", 0},
                                                                                {"mirostat_mode", 0},
                                                                                {"dynatemp_range", 0},
                                                                                {"top_a", 0},
                                                                                {"tfs", 1},
                                                                                {"tfs_z", 1},
                                                                                {"smoothing_factor", 0},
                                                                                {"adaptive_target", 0},
                                                                                {"no_repeat_ngram_size", 0},
                                                                                {"skew", 0}}};
  std::string names;
  for (const auto& [name, neutral] : neutral_values) {
    const Field field = body[name];
    if (field.is_number() && field.json() > 0 && field.json() != neutral) names.append(" ").append(name);
  }
  for (const std::string_view name : {"temperature_last", "token_healing", "dynamic_temperature"}) {
    if (body[name].is_boolean() && body[name].boolean()) names.append(" ").append(name);
  }
  if (body["samplers"].is_list()) names += " samplers (the order)";
  if (!names.empty()) spdlog::warn("not implemented, and ignored:{}", names);
}

const std::string& short_text(const Field& field) {
  if (field.text().size() > max_string_bytes) field.refuse(fmt::format("at most {} bytes", max_string_bytes));
  return field.text();
}

// A string or a list of them. Token ids may stand among them if there is a place for those.
std::vector<std::string> read_strings(const Field& field, std::vector<Token>* tokens = nullptr) {
  const std::vector<Field> items = field.is_text() ? std::vector{field} : field.items();
  if (items.size() > max_strings) field.refuse(fmt::format("at most {} are allowed", max_strings));
  std::vector<std::string> strings;
  for (const Field& item : items) {
    if (tokens != nullptr && item.is_number()) {
      tokens->push_back(item.integer(0));
    } else if (item && !item.text().empty()) {
      strings.push_back(short_text(item));
    }
  }
  return strings;
}

// SillyTavern sends this list as JSON text.
std::vector<std::string> read_breakers(const Field& field) {
  if (!field.is_text() || !field.text().starts_with('[')) return read_strings(field);
  const Json decoded = parse_object(fmt::format(R"({{"{}":{}}})", field.path(), field.text()), field.path());
  return read_strings(Field(decoded)[field.path()]);
}

std::optional<uint64_t> read_seed(const Field& field) {
  if (!field) return std::nullopt;
  const bool exact = field.json().is_number_unsigned();
  const double value = field.number(-0x1p63, 0x1p64);
  if (!exact && (value != std::floor(value) || value > 0x1p53)) field.expected("a whole number");
  // llama-server's spellings of "random".
  if (value == -1 || value == UINT32_MAX) return std::nullopt;
  return exact ? field.json().get<uint64_t>() : static_cast<uint64_t>(field.json().get<int64_t>());
}

SamplingChoices read_sampling(const Field& body) {
  SamplingChoices sampling;
  body["temperature"].read_number(sampling.temperature, 0, 100);
  body["top_p"].read_number(sampling.top_p, 0, 1);
  body["top_k"].read_integer(sampling.top_k, -1);
  body["min_p"].read_number(sampling.min_p, 0, 1);
  sampling.seed = read_seed(body["seed"]);
  body["presence_penalty"].read_number(sampling.presence_penalty, -100, 100);
  body["frequency_penalty"].read_number(sampling.frequency_penalty, -100, 100);

  const Field repetition = body.first_of({"repeat_penalty", "repetition_penalty", "rep_pen"});
  repetition.read_number(sampling.repetition_penalty, 0.01, 100);
  // Each spelling keeps its own engine's window, and its own meaning of 0.
  if (repetition && repetition.path() != "repeat_penalty") sampling.repetition_window = -1;
  if (const Field range =
          body.first_of({"penalty_range", "repetition_range", "repetition_penalty_range", "rep_pen_range"})) {
    sampling.repetition_window = range.integer(-1) == 0 ? -1 : range.integer(-1);
  }
  body["repeat_last_n"].read_integer(sampling.repetition_window, -1);

  body["dry_multiplier"].read_number(sampling.dry_multiplier, 0, 100);
  body["dry_base"].read_number(sampling.dry_base, 0, 100);
  if (sampling.dry_base && *sampling.dry_base < 1) sampling.dry_base.reset();  // Other servers' "unset".
  body["dry_allowed_length"].read_integer(sampling.dry_allowed_length, 0);
  if (const Field range = body["dry_range"]) sampling.dry_window = range.integer(-1) == 0 ? -1 : range.integer(-1);
  body["dry_penalty_last_n"].read_integer(sampling.dry_window, -1);
  if (const Field breakers = body["dry_sequence_breakers"]) sampling.dry_breakers = read_breakers(breakers);

  body["xtc_probability"].read_number(sampling.xtc_probability, 0, 1);
  body["xtc_threshold"].read_number(sampling.xtc_threshold, 0, 1);
  log_missing_samplers(body);
  return sampling;
}

TextOrTokens token_or_text(std::string_view text) {
  Token token = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), token);
  if (error == std::errc() && end == text.end()) return std::vector{token};
  return std::string(text);
}

std::vector<TokenBias> read_biases(const Field& body) {
  std::vector<TokenBias> biases;
  const auto add = [&](const Field& field, TextOrTokens target, const Field& amount) {
    if (biases.size() == max_biases) field.refuse(fmt::format("at most {} entries are allowed", max_biases));
    const auto* text = std::get_if<std::string>(&target);
    if (text != nullptr && text->size() > max_string_bytes) field.refuse("an entry's text is too long");
    const bool ban = !amount || (amount.is_boolean() && !amount.boolean());
    biases.push_back(
        {field.path(), std::move(target), ban ? -INFINITY : static_cast<float>(amount.number(-1e30, 1e6))});
  };
  const Field bias = body["logit_bias"];
  if (bias.is_list()) {
    for (const Field& entry : bias.items()) {
      const std::vector<Field> pair = entry.items();
      if (pair.size() != 2 || !pair[1]) entry.expected("a token and its bias");
      add(bias, pair[0].is_text() ? TextOrTokens(pair[0].text()) : std::vector{pair[0].integer(0)}, pair[1]);
    }
  } else {
    for (const auto& [key, amount] : bias.members()) {
      if (amount) add(bias, token_or_text(key), amount);
    }
  }
  const Field bans = body.first_of({"banned_tokens", "custom_token_bans"});
  if (bans.is_text()) {
    for (const std::string_view piece : split(bans.text(), ',')) add(bans, token_or_text(trim(piece)), {});
  } else if (bans) {
    add(bans, bans.tokens(), {});
  }
  return biases;
}

OutputShape schema_shape(const Field& schema) {
  if (schema.is_text()) return {OutputShape::Kind::json_schema, schema.text(), schema.path()};
  if (schema.is_object() && schema.json().empty()) return {OutputShape::Kind::json_object, "", schema.path()};
  return {OutputShape::Kind::json_schema, schema.object_text(), schema.path()};
}

std::optional<OutputShape> read_format(const Field& format) {
  const std::string type = format["type"].keyword();
  if (!format || type == "text") return std::nullopt;
  const Field nested = format["json_schema"];
  const Field schema = nested ? nested["schema"] : format["schema"];
  if (type != "json_schema" && type != "json_object" && type != "json" && !(type.empty() && schema)) {
    format["type"].expected("text, json_object or json_schema");
  }
  if (schema || type == "json_schema") return schema_shape(schema);
  return OutputShape{OutputShape::Kind::json_object, "", format.path()};
}

OutputShape read_shape(const Field& body) {
  std::vector<OutputShape> shapes;
  const Field text_format = body["text"].is_object() ? body["text"]["format"] : Field();
  for (const Field& format :
       {body["response_format"], text_format, body["output_config"]["format"], body["output_format"]}) {
    if (auto shape = read_format(format)) shapes.push_back(std::move(*shape));
  }
  const auto given = [](const Field& field) { return field && !(field.is_text() && trim(field.text()).empty()); };
  // Front ends leave an empty schema in every request.
  if (const Field schema = body["json_schema"]; shapes.empty() && given(schema) && !schema.json().empty()) {
    shapes.push_back(schema_shape(schema));
  }
  if (const Field grammar = given(body["grammar"]) ? body["grammar"] : body["grammar_string"]; given(grammar)) {
    shapes.push_back({OutputShape::Kind::gbnf, grammar.text(), grammar.path()});
  }
  if (const Field pattern = body["regex_pattern"]; given(pattern)) {
    shapes.push_back({OutputShape::Kind::regex, pattern.text(), pattern.path()});
  }
  if (shapes.size() > 1) {
    throw RequestError(shapes[1].field, fmt::format("{} and {} cannot both apply", shapes[0].field, shapes[1].field));
  }
  return shapes.empty() ? OutputShape() : shapes.front();
}

// Later spellings outrank earlier ones: objects, then flat fields, then (inside the template) its variables.
void read_thinking(const Field& body, GenerationRequest& request) {
  Conversation& conversation = request.conversation;
  const Field thinking = body["thinking"].is_object() ? body["thinking"] : Field();
  const Field reasoning = body["reasoning"].is_object() ? body["reasoning"] : Field();
  if (const Field type = thinking["type"]) conversation.thinking = type.keyword() != "disabled";
  reasoning["enabled"].read_boolean(conversation.thinking);
  for (const std::string_view name : {"thinking", "reasoning", "think"}) {
    if (body[name].is_boolean()) conversation.thinking = body[name].boolean();
  }
  body["enable_thinking"].read_boolean(conversation.thinking);

  for (const Field& effort : {body["output_config"]["effort"], reasoning["effort"], body["reasoning_effort"]}) {
    if (!effort.keyword().empty()) conversation.effort = effort.keyword();
  }
  const Field flat_budget = body.first_of({"reasoning_budget_tokens", "reasoning_budget", "thinking_budget",
                                           "thinking_token_budget", "thinking_budget_tokens"});
  for (const Field& budget : {thinking["budget_tokens"], reasoning["max_tokens"], flat_budget}) {
    if (budget && budget.integer(INT32_MIN) >= 0) request.thinking_budget = budget.integer(0);
  }
  if (const Field message = body["reasoning_budget_message"]) request.budget_message = short_text(message);
  if (const Field format = body["reasoning_format"]) request.separate_reasoning = format.keyword() != "none";

  Json variables = Json::object();
  for (const Field& source : {body["template_vars"], body["chat_template_kwargs"]}) {
    const auto members = source.members();
    if (members.size() > max_strings) source.refuse(fmt::format("at most {} are allowed", max_strings));
    for (const auto& [name, value] : members) {
      // A template tests this one with `is false`, so "false" in quotes would leave thinking on.
      if (value) variables[name] = name == "enable_thinking" ? Json(value.boolean()) : value.json();
    }
  }
  if (!variables.empty()) conversation.template_variables = to_text(variables);
}

void read_log_probabilities(const Field& body, GenerationRequest& request) {
  const Field wanted = body["logprobs"];
  if (wanted.is_number()) {
    request.top_token_count = wanted.integer(0, max_top_tokens);
  } else if (wanted.boolean_or(false)) {
    request.top_token_count = 0;
  }
  if (const Field count = body.first_of({"top_logprobs", "n_probs"}); count && count.integer(0, max_top_tokens) > 0) {
    request.top_token_count = count.integer(0);
  }
}

}  // namespace

GenerationRequest read_settings(const Field& body) {
  GenerationRequest request;
  request.model = body["model"].text_or("");
  request.sampling = read_sampling(body);
  body.first_of(
          {"max_completion_tokens", "max_tokens", "max_output_tokens", "n_predict", "max_new_tokens", "max_length"})
      .read_integer(request.max_tokens, -1);
  body.first_of({"min_tokens", "min_length"}).read_integer(request.min_tokens, 0);
  request.ignore_eos = body["ignore_eos"].boolean_or(false) || body["ban_eos_token"].boolean_or(false);
  body.first_of({"n", "n_cmpl"}).read_integer(request.choices_per_prompt, 1, max_choices);
  request.stop_strings = read_strings(body.first_of({"stop", "stop_sequences", "stop_sequence", "stopping_strings"}),
                                      &request.stop_tokens);
  request.banned_strings = read_strings(body["banned_strings"]);
  request.biases = read_biases(body);
  request.shape = read_shape(body);
  read_thinking(body, request);
  read_log_probabilities(body, request);
  body["cache_prompt"].read_boolean(request.cache_prompt);
  body["loop_detect_window"].read_integer(request.loop_window, 0, 1 << 20);
  if (const Field drafts = body["fixed_drafts"]) {
    FixedDrafts& fixed = request.fixed_drafts.emplace();
    drafts["mtp_depth"].read_integer(fixed.mtp_depth, 0, 64);
    drafts["rows"].read_integer(fixed.rows, 0, 64);
  }
  return request;
}

}  // namespace pergola::server

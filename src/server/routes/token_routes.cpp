#include <nlohmann/json.hpp>

#include "server/generation/generation.h"
#include "server/protocols/protocol.h"
#include "server/routes/routes.h"
#include "text/utf8.h"

namespace pergola::server {
namespace {

Prompt render(const Call& call, const Protocol& protocol, const Json& body) {
  const GenerationRequest request = protocol.read(Field(body));
  return call.acquire(request.model)->build_prompt(request);
}

Route counting_route(std::string path, const Protocol& protocol) {
  return {"POST", std::move(path), [&protocol](const Call& call) {
            Json reply{{"input_tokens", render(call, protocol, call.read_json()).tokens.size()}};
            if (&protocol != &messages_protocol) reply["object"] = "response.input_tokens";
            call.send_json(reply);
          }};
}

void apply_template(const Call& call) {
  call.send_json({{"prompt", render(call, chat_protocol, call.read_json()).text}});
}

std::vector<Token> encode(const Tokenizer& tokenizer, const Field& text, const Field& parse_markers) {
  if (text.text().size() > max_text_bytes) text.refuse("at most " + std::to_string(max_text_bytes >> 20) + " MiB");
  return tokenizer.encode(text.text(),
                          parse_markers.boolean_or(true) ? Tokenizer::Markers::parse : Tokenizer::Markers::as_text);
}

Json piece_json(std::string_view piece) {
  return is_valid_utf8(piece) ? Json(piece) : Json(std::vector<uint8_t>(piece.begin(), piece.end()));
}

void tokenize(const Call& call) {
  const Json json = call.read_json();
  const Field body(json);
  const ModelHost::Lease model = call.acquire(body["model"].text_or(""));
  const bool with_pieces = body["with_pieces"].boolean_or(false);
  const Tokenizer& tokenizer = model->tokenizer();
  // As a tree, millions of tokens would take gigabytes.
  std::string items;
  for (const Token token : encode(tokenizer, body.first_of({"content", "prompt"}), body["parse_special"])) {
    if (!items.empty()) items += ',';
    items += with_pieces ? to_text(Json{{"id", token}, {"piece", piece_json(tokenizer.piece(token))}})
                         : std::to_string(token);
  }
  call.exchange.send(200, "application/json", R"({"tokens":[)" + std::move(items) + "]}");
}

void encode_for_tabby(const Call& call) {
  const Json json = call.read_json();
  const Field body(json);
  const Field text = body["text"];
  const std::vector<Token> tokens =
      text.is_list() ? render(call, chat_protocol, {{"messages", text.json()}, {"add_generation_prompt", false}}).tokens
                     : encode(call.acquire("")->tokenizer(), text, body["encode_special_tokens"]);
  call.send_json({{"tokens", tokens}, {"length", tokens.size()}});
}

Route decoding_route(std::string path, const char* key) {
  return {"POST", std::move(path), [key](const Call& call) {
            const Json json = call.read_json();
            const Field body(json);
            const ModelHost::Lease model = call.acquire(body["model"].text_or(""));
            const std::vector<Token> tokens = to_tokens(body["tokens"].tokens(), model->tokenizer(), "tokens");
            call.send_json({{key, model->tokenizer().decode(tokens, body["decode_special_tokens"].boolean_or(true))}});
          }};
}

}  // namespace

std::vector<Route> token_routes() {
  return {
      counting_route("/messages/count_tokens", messages_protocol),
      counting_route("/responses/input_tokens", responses_protocol),
      counting_route("/chat/completions/input_tokens", chat_protocol),
      {"POST", "/apply-template", apply_template},
      {"POST", "/tokenize", tokenize},
      {"POST", "/token/encode", encode_for_tabby},
      decoding_route("/detokenize", "content"),
      decoding_route("/token/decode", "text"),
  };
}

}  // namespace pergola::server

#pragma once

#include "server/generation/reply.h"
#include "server/protocols/protocol.h"

// The parts of replies that several protocols share.
namespace pergola::server {

Json timings_json(const Timings& timings);
Json progress_json(const PromptProgress& progress);
// Each token from `first` on as {id, token, logprob, bytes, top_logprobs}.
Json log_probabilities_json(const Choice& choice, size_t first, const Tokenizer& tokenizer);

// The frame of OpenAI's chat and text completions, which differ in what a choice holds.
class ChoicesWriter : public ReplyWriter {
 public:
  Json whole(const Reply& reply) final;
  void update(const Reply& reply, const Update& update) final;
  void keep_alive(const Reply& reply) final;
  void end(const Reply& reply) final;

 protected:
  struct Names {
    std::string id_prefix, whole_object, chunk_object;
  };

  ChoicesWriter(const WriterContext& context, Names names);

  virtual Json whole_choice(const Choice& choice) = 0;
  // What a chunk's choice holds for this change, or null if the protocol has no word for it.
  virtual Json piece(const Choice& choice, const Change& change) = 0;
  virtual Json empty_piece() const = 0;
  virtual Json log_probabilities(const Choice& choice, size_t first) = 0;

  void emit_piece(const Reply& reply, int choice, Json fields);

 private:
  Json frame(const Reply& reply, const std::string& object) const;
  Json chunk(const Reply& reply, int choice, Json fields) const;

  Names names_;
  bool include_usage_;
  bool timings_per_token_;
  bool return_progress_;
};

}  // namespace pergola::server

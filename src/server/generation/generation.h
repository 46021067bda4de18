#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "server/generation/loaded_model.h"
#include "server/generation/reply.h"
#include "server/generation/request.h"

namespace pergola::server {

// One request under way. Destroying it cancels what is left.
class Generation {
 public:
  // Throws RequestError before anything runs. `wake` is called on the engine's thread when `advance` has something to
  // give, perhaps after this object is gone; it must not block. The model must outlive this object.
  Generation(const LoadedModel& model, const GenerationRequest& request, const std::function<void()>& wake);
  Generation(const Generation&) = delete;
  Generation& operator=(const Generation&) = delete;
  ~Generation();

  // Brings the reply up to date and says what changed. Never waits; throws DeviceError if the engine failed, and
  // RequestError if the grammar proved too costly.
  std::vector<Update> advance();

  const Reply& reply() const { return reply_; }
  bool finished() const;

 private:
  struct Job;

  void submit(Job& job);

  Engine& engine_;
  std::string shape_field_;
  Reply reply_;
  std::vector<Job> jobs_;  // One for each choice.
};

// Markers in the text are parsed. Throws a RequestError that names `field` for an id outside the vocabulary.
std::vector<Token> to_tokens(const TextOrTokens& piece, const Tokenizer& tokenizer, const std::string& field);

}  // namespace pergola::server

#pragma once

#include <memory>
#include <span>
#include <vector>

#include "engine/plan.h"
#include "server/generation/loaded_model.h"

namespace pergola {
class Model;
}

namespace pergola::lab {

// Gives the logits at every position of a text, which no API does. The model is placed as the server would place it,
// and reads the text as the server reads a prompt.
class Scorer {
 public:
  explicit Scorer(const server::ModelSettings& settings);
  ~Scorer();

  const Checkpoint& checkpoint() const { return *files_.trunk; }
  const Plan& plan() const { return plan_; }
  const Tokenizer& tokenizer() const { return tokenizer_; }
  int width() const { return checkpoint().config().vocabulary_size; }  // Of a row of logits, padding included.

  // The tokens must outlive the reading.
  void start(std::span<const Token> tokens);
  // The next few rows, good until the next call. Empty at the end.
  std::span<const float> next_rows();

 private:
  void read_chunk();

  ModelFiles files_;
  Plan plan_;
  Tokenizer tokenizer_;
  std::unique_ptr<Model> model_;
  std::vector<int32_t> pages_;
  std::vector<float> logits_;
  std::span<const Token> tokens_;
  int chunk_start_ = 0;
  int read_ = 0;
  int scored_ = 0;
};

}  // namespace pergola::lab

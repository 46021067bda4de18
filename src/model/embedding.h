#pragma once

#include <span>
#include <vector>

#include "core/numeric.h"
#include "core/thread_pool.h"
#include "formats/matrix.h"

namespace pergola {

// What a row of a step starts from.
struct RowInput {
  Token token = 0;
  const float* embedding = nullptr;  // If set, in place of the token's: a picture's.
};

// The token embedding, which stays in the model's mapped file.
class Embedding {
 public:
  Embedding(Matrix matrix, int thread_count);

  // Writes [row][hidden].
  void fill(std::span<const RowInput> inputs, std::span<float> rows);

 private:
  std::span<const float> remembered(Token token);

  Matrix matrix_;
  ThreadPool threads_;
  // The device waits while a decode step's rows are made, and a drafted token is needed several times in a round.
  std::vector<Token> recent_tokens_;
  std::vector<float> recent_rows_;
};

}  // namespace pergola

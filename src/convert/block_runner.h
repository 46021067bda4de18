#pragma once

#include <span>
#include <vector>

#include "backend/cpu/watcher.h"
#include "convert/grid.h"
#include "model/stage.h"

// A *stream* is the residuals of rows of tokens between two blocks: [row][token * hidden].
namespace pergola::convert {

// The embeddings of `tokens`, in rows of `row_length`.
Grid embed(const Checkpoint& model, std::span<const Token> tokens, int row_length);

// One block of a model, loaded alone on the CPU. The one after the last is the final norm with the head.
class BlockRunner {
 public:
  BlockRunner(const Checkpoint& model, int block, int row_length, int thread_count);

  // The residuals after the block, which hold until the next call.
  std::span<const float> run(std::span<const float> residuals, const cpu::Watcher& watcher = nullptr);
  void advance(Grid& stream);

  // Of the head: the log-probabilities after max_decode_rows tokens at most, as [token][token_count].
  Grid predict(std::span<const float> residuals, int token_count);

 private:
  void prefill(std::span<const float> residuals);

  const ModelConfig& config_;
  int block_;
  PoolShape pools_;
  const cpu::Watcher* watcher_ = nullptr;
  Stage stage_;
  std::vector<int32_t> pages_;
};

// For each of `streams`, the mean over tokens of KL(reference || stream). Only the rows from `first_row` on count.
std::vector<double> divergences(BlockRunner& reference_head, const Grid& reference, BlockRunner& head,
                                std::span<const Grid> streams, size_t first_row, int hidden_size, int token_count);

}  // namespace pergola::convert

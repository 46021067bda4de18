#pragma once

#include <span>
#include <vector>

#include "backend/watcher.h"
#include "convert/stream.h"
#include "model/stage.h"

namespace pergola::convert {

// One block of a model, loaded alone. The one after the last is the final norm with the head.
class BlockRunner {
 public:
  BlockRunner(const Device& device, const Checkpoint& model, int block, int row_length);
  BlockRunner(BlockRunner&&) = delete;
  ~BlockRunner();

  // The residuals after the block, which hold until the next call. Both are [token][hidden].
  ConstView run(ConstView residuals, Watcher watcher = nullptr);
  void advance(Stream& stream);

  // Of the head: the log-probabilities after max_decode_rows tokens at most, as [token][token_count] and padding.
  Grid predict(ConstView residuals, int token_count);

 private:
  Placement place(const Device& device, const Checkpoint& model);
  void prefill(ConstView residuals);

  Arithmetic& arithmetic_;
  const ModelConfig& config_;
  int block_;
  PoolShape pools_;
  Watcher watcher_;
  std::shared_ptr<void> room_;
  Stage stage_;
  std::vector<int32_t> pages_;
};

// For each of `streams`, the mean over tokens of KL(reference || stream). Only the rows from `first_row` on count.
std::vector<double> divergences(Arithmetic& arithmetic, BlockRunner& reference_head, const Stream& reference,
                                BlockRunner& head, std::span<const Stream> streams, size_t first_row, int token_count);

}  // namespace pergola::convert

#include "backend/cuda/attention/scratch.h"

#include <algorithm>
#include <utility>

#include "core/numeric.h"

namespace pergola::cuda {

int max_decode_splits(const AttentionConfig& config, int context) {
  constexpr int max_blocks = 340;  // Two for each multiprocessor of an RTX 5090.
  return std::max(1, std::min(max_blocks / std::max(1, config.kv_head_count), divide_up(context, chunk_tokens)));
}

AttentionScratch::AttentionScratch(const AttentionConfig& config, KvFormat format, int context, int rows)
    : partial_rows(std::max(rows, max_decode_rows * max_decode_splits(config, context))) {
  const auto take = [this](size_t size) { return std::exchange(bytes, bytes + round_up(size, allocation_alignment)); };
  const size_t vector_bytes = kv_vector_bytes(config.head_size, 16);
  const size_t piece_bytes =
      vector_bytes * config.kv_head_count * std::min(piece_tokens, round_up(context, page_tokens));
  queries = take(vector_bytes * config.head_count * rows);
  partials = take(vector_bytes * config.head_count * partial_rows);
  log_sums = take(sizeof(float) * config.head_count * partial_rows);
  expanded_keys = take(format.key_bits == 16 ? 0 : piece_bytes);
  expanded_values = take(format.value_bits == 16 ? 0 : piece_bytes);
}

size_t attention_scratch_bytes(const WorkspaceShape& shape) {
  const int rows = std::max(shape.prefill_rows, max_decode_rows);
  return AttentionScratch(shape.config.attention, shape.kv_format, shape.context, rows).bytes;
}

}  // namespace pergola::cuda

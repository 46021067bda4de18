#include "backend/cuda/attention/scratch.h"

#include <algorithm>
#include <utility>

#include "core/numeric.h"

namespace pergola::cuda {

int max_decode_splits(const AttentionConfig& config, int context) {
  constexpr int max_blocks = 340;  // Two for each multiprocessor of an RTX 5090.
  return std::max(1, std::min(max_blocks / std::max(1, config.kv_head_count), divide_up(context, chunk_tokens)));
}

AttentionScratch::AttentionScratch(const AttentionConfig& config, KvFormat format, int context, StepKind kind,
                                   int rows) {
  constexpr int short_prefill_rows = 2048;  // Below this, a prefill may have to split its keys to fill a card.
  const bool decodes = kind == StepKind::decode;
  const int split_rows = rows * max_decode_splits(config, context);
  partial_rows = decodes ? split_rows : std::clamp(short_prefill_rows, rows, split_rows);

  const auto take = [this](size_t size) { return std::exchange(bytes, bytes + round_up(size, allocation_alignment)); };
  const size_t vector_bytes = kv_vector_bytes(config.head_size, 16);
  const size_t token_bytes = vector_bytes * config.kv_head_count;
  queries = take(vector_bytes * config.head_count * rows);
  partials = take(vector_bytes * config.head_count * partial_rows);
  log_sums = take(sizeof(float) * config.head_count * partial_rows);
  if (decodes) {
    new_tokens = take(2 * token_bytes * rows);
    return;
  }
  const size_t piece_bytes = token_bytes * std::min(piece_tokens, round_up(context, page_tokens));
  expanded_keys = take(format.key_bits == 16 ? 0 : piece_bytes);
  expanded_values = take(format.value_bits == 16 ? 0 : piece_bytes);
}

size_t attention_scratch_bytes(const WorkspaceShape& shape) {
  const auto bytes = [&](StepKind kind, int rows) {
    return AttentionScratch(shape.config.attention, shape.kv_format, shape.context, kind, rows).bytes;
  };
  return std::max(bytes(StepKind::decode, std::min(shape.slot_count * max_tree_rows, max_decode_rows)),
                  bytes(StepKind::prefill, std::max(shape.prefill_rows, max_decode_rows)));
}

}  // namespace pergola::cuda

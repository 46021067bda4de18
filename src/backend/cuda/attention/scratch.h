#pragma once

#include "backend/backend.h"

namespace pergola::cuda {

// The cache is stored, copied and attended to in chunks of this many tokens.
inline constexpr int chunk_tokens = 64;
// A prefill expands a quantized cache to half precision this many tokens at a time.
inline constexpr int piece_tokens = 8192;

// The most splits among which a decode step may share one head's keys.
int max_decode_splits(const AttentionConfig& config, int context);

// Offsets into the scratch memory, for a step of `rows` rows. No step needs more than a longer one of its kind.
struct AttentionScratch {
  AttentionScratch(const AttentionConfig& config, KvFormat format, int context, StepKind kind, int rows);

  int partial_rows = 0;  // Rows times splits may not exceed this.
  size_t queries = 0;
  size_t new_tokens = 0;
  size_t partials = 0;
  size_t log_sums = 0;
  size_t expanded_keys = 0;
  size_t expanded_values = 0;
  size_t bytes = 0;
};

size_t attention_scratch_bytes(const WorkspaceShape& shape);

}  // namespace pergola::cuda

#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "backend/layout.h"

namespace pergola {

struct Row {
  // The parent among the sequence's own rows, always an earlier one, or -1 for a row that follows the cached tokens.
  // Trees come in depth-first order. A prefill's rows are a chain, whatever this says.
  int32_t parent = -1;
  std::array<int32_t, 3> rotary_position = {};  // Time, row, column: all equal in text.
  int32_t state_source = 0;                     // The cell that `join` reads.
};

// One sequence's run of rows.
struct Run {
  int slot = 0;
  int first_row = 0;
  int row_count = 0;
  // Tokens in the KV cache once `accepted` is committed. Row i is written at length + i, and sees those tokens, its
  // ancestors and itself.
  int length = 0;
  std::span<const int32_t> pages;  // Enough for length + row_count tokens, and for the last step's rows.
  // The path to commit from this slot's last decode step: rows of that step's run, from the root down. They become
  // tokens length - accepted.size() and on.
  std::span<const uint8_t> accepted;
  int state_target = 0;  // `keep` writes row i to this cell + i.
};

enum class StepKind : uint8_t {
  // Up to max_decode_rows rows of any sequences. Nothing is committed but the `accepted` paths. A row's results are
  // the same to the bit whatever else is in the step, and whether its ancestors are in the step or committed.
  decode,
  // A chunk of one sequence, committed at once. It has no `accepted` path: settle that first.
  prefill,
  // No rows: only the `accepted` paths, for `settle`.
  settle,
};

struct Step {
  StepKind kind = StepKind::decode;
  std::span<const Run> runs;
  std::span<const Row> rows;
  std::span<const int32_t> outputs;  // The cells that `score` reads, at most max_decode_rows.
  // If not empty, `score` computes only these runs of 128 tokens, given in rising order and an even number of them.
  std::span<const int32_t> vocabulary_groups;
};

}  // namespace pergola

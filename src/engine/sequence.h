#pragma once

#include <array>
#include <deque>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "engine/cache/prefix_cache.h"
#include "engine/draft/acceptance.h"
#include "engine/draft/lookup.h"
#include "engine/draft/tree.h"
#include "engine/engine.h"
#include "engine/transcript.h"

namespace pergola {

// A slot's cells: a ring for the trunk's rows, then the MTP layer's first step of a round, then its later steps.
inline constexpr int ring_cells = 3 * max_tree_rows;
inline constexpr int first_draft_cells = ring_cells;
inline constexpr int later_draft_cells = ring_cells + max_tree_rows;
static_assert(later_draft_cells + max_tree_rows == cells_per_slot);

// A request, and how far the model has got with it.
struct Sequence {
  Sequence(RequestId request_id, Request request, std::shared_ptr<Sink> sink, const Plan& plan)
      : id(request_id), text(std::move(request), std::move(sink), plan.context) {
    lease.owner = text.request().cache_prompt ? 0 : id;
    accepted.reserve(max_tree_rows);
    if (plan.lookup) lookup.emplace(text.tokens(), text.max_size());
  }

  RequestId id;
  Transcript text;
  bool was_admitted = false;

  // While it runs.
  int slot = -1;
  int first_cell = 0;  // The slot's.
  Lease lease;
  int length = 0;                 // Tokens in the KV cache and the recurrent state, once `accepted` is committed.
  std::vector<uint8_t> accepted;  // Rows of its last decode step.
  int read_end = 0;               // Prefill stops here, or up to max_tree_rows short of it.
  std::deque<int> snapshot_positions;
  int last_snapshot = 0;

  // The MTP layer's cache lags behind the trunk's while nothing is drafted. Its missing entries' sources are kept.
  int draft_length = 0;
  std::array<int, 4 * max_tree_rows> source_cells = {};

  std::optional<LookupIndex> lookup;
  DraftTree tree;
  Acceptance acceptance{48};
  RunningRate mtp_hits{0, 1};  // Of the layer's first choice. Set on admission.
  int rounds_without_mtp = 0;

  // The cell with the trunk's state of the token before `index`.
  int& source_cell(int index) { return source_cells[index % source_cells.size()]; }
  int last_cell() { return source_cell(length); }

  int pending() const { return text.size() - length; }
  bool is_reading() const { return !snapshot_positions.empty() || read_end - length > max_tree_rows; }
};

}  // namespace pergola

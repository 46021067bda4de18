#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "backend/step.h"
#include "engine/sequence.h"

namespace pergola {

// Gathers a step's runs and rows, in memory that is kept from step to step.
class StepBuilder {
 public:
  explicit StepBuilder(int max_rows) {
    runs_.reserve(max_slots);
    rows_.reserve(max_rows);
    inputs_.reserve(max_rows);
    outputs_.reserve(max_decode_rows);
  }

  void clear() {
    runs_.clear();
    rows_.clear();
    inputs_.clear();
    outputs_.clear();
  }

  void add_run(const Sequence& sequence, int length, int first_cell, std::span<const uint8_t> accepted = {}) {
    runs_.push_back({.slot = sequence.slot,
                     .first_row = row_count(),
                     .length = length,
                     .pages = sequence.lease.pages,
                     .accepted = accepted,
                     .state_target = first_cell});
  }

  // Each adds a row to the last run, and returns its cell. A token follows the run's last row.
  int add_token(const Transcript& text, int index, int source_cell = 0) {
    return add_row({runs_.back().row_count - 1, text.rotary_position(index), source_cell}, text.input(index));
  }
  int add_draft(const Transcript& text, const DraftNode& node, int parent_row, int source_cell = 0) {
    return add_row({parent_row, text.rotary_position(text.size() - 1 + node.depth), source_cell},
                   {.token = node.token});
  }

  // Repeats the last row, as its sibling, up to `count` times while the run has room. Returns how often.
  int pad_run(const Transcript& text, int count) {
    const Run& run = runs_.back();
    count = std::min({count, max_tree_rows - run.row_count, text.max_size() - run.length - run.row_count});
    for (int added = 0; added < count; ++added) add_row(Row(rows_.back()), RowInput(inputs_.back()));
    return count;
  }

  void add_output(int cell) { outputs_.push_back(cell); }

  int run_count() const { return static_cast<int>(runs_.size()); }
  int row_count() const { return static_cast<int>(rows_.size()); }
  int output_count() const { return static_cast<int>(outputs_.size()); }
  Step step(StepKind kind, std::span<const int32_t> vocabulary_groups = {}) const {
    return {kind, runs_, rows_, outputs_, vocabulary_groups};
  }
  std::span<const RowInput> inputs() const { return inputs_; }

 private:
  int add_row(const Row& row, const RowInput& input) {
    rows_.push_back(row);
    inputs_.push_back(input);
    return runs_.back().state_target + runs_.back().row_count++;
  }

  std::vector<Run> runs_;
  std::vector<Row> rows_;
  std::vector<RowInput> inputs_;
  std::vector<int32_t> outputs_;
};

}  // namespace pergola

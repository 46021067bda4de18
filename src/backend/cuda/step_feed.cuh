#pragma once

#include <span>
#include <vector>

#include "backend/cuda/card.cuh"
#include "backend/cuda/workspace.h"

namespace pergola::cuda {

// Brings a step's description and embeddings to the card. One kernel reads them from pinned memory, which is quicker
// than a copy engine for the few kilobytes of a decode step.
class StepFeed {
 public:
  // Without `sends_rows`, `describe` gives the residual itself to be filled.
  StepFeed(const Card& card, const WorkspaceShape& shape, const Workspace& workspace, bool sends_rows);

  // Backend::begin
  std::span<float> describe(const Step& step);

  // Queues the transfer, after which the residual holds the embeddings.
  void send();

  // The embeddings on the device, at any point of a run. For many rows this costs the residual.
  const float* embeddings();

  const StepView& view() const { return view_; }
  std::span<const int32_t> outputs() const { return {header_->outputs, output_count_}; }
  std::span<const int32_t> vocabulary_groups() const { return {header_->vocabulary_groups, group_count_}; }

  // The host memory that held the embeddings, for the same number of rows on their way back.
  std::span<float> host_rows() const;

 private:
  void describe_run(const Step& step, int index);

  const Card& card_;
  WorkspaceShape shape_;
  Workspace workspace_;
  bool sends_rows_;
  const StepHeader* header_;  // Device memory.
  size_t updates_offset_, embeddings_offset_;
  Staging staging_;
  std::byte* staged_ = nullptr;
  std::vector<int32_t> page_table_;  // What the device's table holds, so that only changes travel.
  int update_count_ = 0;
  StepView view_;
  size_t output_count_ = 0;
  size_t group_count_ = 0;
};

}  // namespace pergola::cuda

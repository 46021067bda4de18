#include "lab/eval/scorer.h"

#include <algorithm>
#include <numeric>

#include "engine/placements.h"
#include "model/model.h"

namespace pergola::lab {

Scorer::Scorer(const server::ModelSettings& settings)
    : files_(open_model_files(settings.location, settings.draft_location)),
      plan_(make_plan(files_, probe_devices(settings.engine), settings.engine)),
      tokenizer_(files_.trunk->read_text_assets().vocabulary),
      model_(std::make_unique<Model>(files_, placements(plan_, settings.engine), pool_shape(plan_), tokenizer_.size())),
      pages_(divide_up(plan_.context, page_tokens)) {
  std::iota(pages_.begin(), pages_.end(), 0);
}

Scorer::~Scorer() = default;

void Scorer::start(std::span<const Token> tokens) {
  if (std::ssize(tokens) > plan_.context)
    fail("a row of {} tokens exceeds the context of {}", tokens.size(), plan_.context);
  tokens_ = tokens;
  read_ = scored_ = 0;
  model_->slot_state(0, 0).clear();
}

void Scorer::read_chunk() {
  chunk_start_ = read_;
  read_ = std::min(read_ + plan_.prefill_rows, static_cast<int>(tokens_.size()));
  std::vector<Row> rows;
  std::vector<RowInput> inputs;
  for (int index = chunk_start_; index < read_; ++index) {
    rows.push_back({.parent = index - chunk_start_ - 1, .rotary_position = {index, index, index}});
    inputs.push_back({.token = tokens_[index]});
  }
  const Run run{.row_count = read_ - chunk_start_,
                .length = chunk_start_,
                .pages = pages_,
                .state_target = model_->pools().prefill_cell()};
  model_->run_trunk({.kind = StepKind::prefill, .runs = {&run, 1}, .rows = rows}, inputs);
}

std::span<const float> Scorer::next_rows() {
  if (scored_ == std::ssize(tokens_)) return {};
  if (scored_ == read_) read_chunk();
  std::vector<int32_t> cells(std::min(max_decode_rows, read_ - scored_));
  std::iota(cells.begin(), cells.end(), model_->pools().prefill_cell() + scored_ - chunk_start_);
  model_->run_trunk({.outputs = cells}, {});
  logits_.resize(cells.size() * width());
  model_->read_logits(logits_);
  scored_ += static_cast<int>(cells.size());
  return logits_;
}

}  // namespace pergola::lab

#include "model/stage.h"

#include <algorithm>
#include <functional>

namespace pergola {

Stage::Stage(const ModelFiles& files, const Placement& placement, const PoolShape& pools, int token_count)
    : backend_(placement.make_backend(placement.backend)),
      weights_(*backend_),
      layout_(files.trunk->config(), placement.layers, pools),
      layers_(placement.layers),
      is_interrupted_(layers_.first < pools.offloaded_layers) {
  backend_->reserve(placement.reserved_bytes, workspace_shape(files.trunk->config(), layout_, pools, token_count,
                                                              measure_tower(files, placement.backend.kind)));
  pages_ = allocate(layout_.page_bytes(), pools.page_count);
  states_ = allocate(layout_.state_bytes(), pools.slot_count + pools.snapshot_count);
  cells_ = allocate(layout_.cell_bytes, pools.cell_count());
  parts_ = allocate(layout_.part_bytes, 2);

  Strided pages = pages_;
  Strided states = states_;
  Strided logs = allocate(layout_.log_bytes(), pools.slot_count);
  const auto attach = [&](MixerBlock& block) {
    if (block.kind == Mixer::attention) {
      block.attention.format = pools.kv_format;
      block.attention.pages = pages;
      pages.base += layout_.layer_page_bytes;
    } else {
      block.delta.states = states;
      block.delta.logs = logs;
      states.base += layout_.layer_state_bytes;
      logs.base += layout_.layer_log_bytes;
    }
  };
  feed_forwards_.resize(files.trunk->config().layers.size());
  for (int layer = 0; layer < std::ssize(feed_forwards_); ++layer) {
    if (placement.layers.has_mixer(layer))
      attach(mixers_.emplace_back(load_mixer(weights_, files, layer, placement.layers.shard)));
    if (placement.layers.has_feed_forward(layer, pools))
      feed_forwards_[layer] =
          load_feed_forward(weights_, files, layer, layers_.shard, layers_.expert_cache.slot_count > 0);
  }
  if (layout_.has_head) head_ = load_head(weights_, files);
  if (layout_.has_draft) {
    draft_ = load_draft_head(weights_, files);
    attach(draft_.mixer);
  }
  streamer_ = std::make_unique<Streamer>(*backend_, files, layers_.streamed);
  backend_->wait();
}

Strided Stage::allocate(size_t record_bytes, int count) {
  return {record_bytes > 0 ? backend_->allocate(record_bytes * count) : nullptr, record_bytes};
}

void Stage::run(int parts, BlockRange blocks) const {
  // Between offloaded experts the programs are many and short, and not worth recording.
  const int program = (parts + (blocks.first << 8)) * (is_interrupted_ && blocks.end - blocks.first == 1 ? -1 : 1);
  const auto ops = [&] { queue(parts, blocks); };
  backend_->run(program, std::cref(ops));
}

void Stage::queue(int parts, BlockRange blocks) const {
  if ((parts & Program::settle_cache) != 0 && layout_.attention_layers > 0) {
    backend_->settle(std::ranges::find(mixers_, Mixer::attention, &MixerBlock::kind)->attention,
                     layout_.attention_layers);
  }
  if ((parts & Program::settle_states) != 0 && layout_.delta_layers > 0) {
    for (const MixerBlock& block : mixers_) {
      if (block.kind == Mixer::delta) backend_->settle(block.delta);
    }
  }
  if ((parts & Program::trunk) != 0) queue_trunk(blocks);
  if ((parts & Program::fill_draft_cache) != 0) queue_draft(true);
  if ((parts & Program::draft) != 0) queue_draft(false);
  if ((parts & Program::score) != 0) backend_->score(cells(), *head_.projection);
}

void Stage::queue_trunk(BlockRange blocks) const {
  backend_->embed();
  const Projection* last = nullptr;
  const int final_norm = 2 * static_cast<int>(feed_forwards_.size());
  for (int block = blocks.first; block < std::min(blocks.end, final_norm); ++block) last = queue_block(block, last);
  if (blocks.end > final_norm) {
    queue_final_norm(last);
  } else {
    backend_->emit(last);
  }
  streamer_->release();
}

const Projection* Stage::queue_block(int block, const Projection* last) const {
  const int layer = block / 2;
  if (block % 2 == 0) return queue_block(mixers_[layer - layers_.first], last);
  return queue_block(layers_.streams(layer) ? streamer_->take() : feed_forwards_[layer], last);
}

void Stage::queue_draft(bool only_cache) const {
  Backend& backend = *backend_;
  const MixerBlock& mixer = draft_.mixer;
  backend.join(draft_.embedding_norm, cells(), draft_.state_norm, *draft_.join);
  backend.project(*draft_.join);
  if (only_cache) {
    backend.normalize(draft_.join, mixer.norm, *mixer.input);
    backend.project(*mixer.input);
    backend.attend(*mixer.input, mixer.attention, nullptr);
  } else {
    backend.keep(queue_block(draft_.feed_forward, queue_block(mixer, draft_.join)), draft_.norm, cells());
  }
}

const Projection* Stage::queue_block(const MixerBlock& block, const Projection* last) const {
  Backend& backend = *backend_;
  backend.normalize(last, block.norm, *block.input);
  streamer_->release();
  backend.project(*block.input);
  if (block.kind == Mixer::attention) {
    backend.attend(*block.input, block.attention, block.output);
  } else {
    backend.recur(*block.input, block.delta, *block.output);
  }
  backend.project(*block.output);
  return block.output;
}

const Projection* Stage::queue_block(const FeedForwardBlock& block, const Projection* last) const {
  Backend& backend = *backend_;
  const Projection& input = block.experts != nullptr ? block.experts->router() : *block.gate_up;
  backend.normalize(last, block.norm, input);
  backend.project(input);
  if (block.experts != nullptr) {
    backend.mix_experts(block.norm, *block.experts);
    return nullptr;
  }
  backend.activate(input, *block.down);
  backend.project(*block.down);
  return block.down;
}

}  // namespace pergola

#include "model/stage.h"

#include <algorithm>

namespace pergola {

Stage::Stage(const ModelFiles& files, const Placement& placement, const PoolShape& pools, int token_count)
    : backend_(placement.make_backend(placement.backend)),
      weights_(*backend_),
      layout_(files.trunk->config(), placement.layers, pools) {
  backend_->reserve(placement.reserved_bytes, workspace_shape(files.trunk->config(), layout_, pools, token_count));
  pages_ = allocate(layout_.page_bytes(), pools.page_count);
  states_ = allocate(layout_.state_bytes(), pools.slot_count + pools.snapshot_count);
  cells_ = allocate(layout_.cell_bytes, pools.cell_count());

  Strided pages = pages_;
  Strided states = states_;
  Strided logs = allocate(layout_.log_bytes(), pools.slot_count);
  const auto attach = [&](Layer& layer) {
    if (layer.mixer == Mixer::attention) {
      layer.attention.format = pools.kv_format;
      layer.attention.pages = pages;
      pages.base += layout_.layer_page_bytes;
    } else {
      layer.delta.states = states;
      layer.delta.logs = logs;
      states.base += layout_.layer_state_bytes;
      logs.base += layout_.layer_log_bytes;
    }
  };
  for (int index = 0; index < placement.layers.count; ++index) {
    attach(layers_.emplace_back(load_layer(weights_, files, placement.layers.first + index)));
  }
  if (layout_.has_head) head_ = load_head(weights_, files);
  if (layout_.has_draft) {
    draft_ = load_draft_head(weights_, files);
    attach(draft_.layer);
  }
  backend_->wait();
}

Strided Stage::allocate(size_t record_bytes, int count) {
  return {record_bytes > 0 ? backend_->allocate(record_bytes * count) : nullptr, record_bytes};
}

void Stage::run(int parts) const {
  backend_->run(parts, [this, parts] { queue(parts); });
}

void Stage::queue(int parts) const {
  if ((parts & Program::settle_cache) != 0 && layout_.attention_layers > 0) {
    backend_->settle(std::ranges::find(layers_, Mixer::attention, &Layer::mixer)->attention, layout_.attention_layers);
  }
  if ((parts & Program::settle_states) != 0) {
    for (const Layer& layer : layers_) {
      if (layer.mixer == Mixer::delta) backend_->settle(layer.delta);
    }
  }
  if ((parts & Program::trunk) != 0) queue_trunk();
  if ((parts & Program::fill_draft_cache) != 0) queue_draft(true);
  if ((parts & Program::draft) != 0) queue_draft(false);
  if ((parts & Program::score) != 0) backend_->score(cells(), *head_.projection);
}

void Stage::queue_trunk() const {
  backend_->embed();
  const Projection* last = nullptr;
  for (const Layer& layer : layers_) last = queue_layer(layer, last);
  if (layout_.has_head) {
    backend_->keep(last, head_.norm, cells());
  } else {
    backend_->emit(last);
  }
}

void Stage::queue_draft(bool only_cache) const {
  Backend& backend = *backend_;
  const Layer& layer = draft_.layer;
  backend.join(draft_.embedding_norm, cells(), draft_.state_norm, *draft_.join);
  backend.project(*draft_.join);
  if (only_cache) {
    backend.normalize(draft_.join, layer.mixer_norm, *layer.mixer_input);
    backend.project(*layer.mixer_input);
    backend.attend(*layer.mixer_input, layer.attention, nullptr);
  } else {
    backend.keep(queue_layer(layer, draft_.join), draft_.norm, cells());
  }
}

const Projection* Stage::queue_layer(const Layer& layer, const Projection* last) const {
  Backend& backend = *backend_;
  backend.normalize(last, layer.mixer_norm, *layer.mixer_input);
  backend.project(*layer.mixer_input);
  if (layer.mixer == Mixer::attention) {
    backend.attend(*layer.mixer_input, layer.attention, layer.mixer_output);
  } else {
    backend.recur(*layer.mixer_input, layer.delta, *layer.mixer_output);
  }
  backend.project(*layer.mixer_output);

  const Projection& widen = layer.experts != nullptr ? layer.experts->router() : *layer.gate_up;
  backend.normalize(layer.mixer_output, layer.feed_forward_norm, widen);
  backend.project(widen);
  if (layer.experts != nullptr) {
    backend.mix_experts(layer.feed_forward_norm, *layer.experts);
    return nullptr;
  }
  backend.activate(widen, *layer.down);
  backend.project(*layer.down);
  return layer.down;
}

}  // namespace pergola

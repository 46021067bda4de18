#include "backend/cpu/attention/attention.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "core/error.h"

namespace pergola::cpu {
namespace {

// A decode step deals a sequence's pages out to this many partial softmaxes, by position alone.
constexpr int max_splits = 8;

// A partial softmax is its sums, then its peak and its total.
size_t partial_floats(const AttentionConfig& config) { return config.head_size + row_multiple; }

int split_count(const Step& step, const Run& run) {
  return step.kind == StepKind::decode ? std::min(divide_up(run.length + run.row_count, page_tokens), max_splits) : 1;
}

// How many of the run's rows `row` sees before itself. If that is all earlier ones, they already lie in its order.
int depth_of(const Step& step, const Run& run, int row) {
  if (step.kind == StepKind::prefill) return row;
  int depth = 0;
  while ((row = step.rows[run.first_row + row].parent) >= 0) ++depth;
  return depth;
}

int group_size(const AttentionConfig& config) { return config.head_count / config.kv_head_count; }

float* query_of(const Attention::Call& call, int row, int head) {
  const AttentionConfig& config = call.layer.config;
  return call.queries[row] + static_cast<size_t>(head) * config.head_size * (config.gated ? 2 : 1);
}

float* output_of(const Attention::Call& call, int row, int head) {
  return call.outputs[row] + static_cast<size_t>(head) * call.layer.config.head_size;
}

}  // namespace

size_t Attention::scratch_floats(const AttentionConfig& config, size_t rows) {
  return rows * max_head_size + partial_floats(config) * max_splits * config.head_count * max_decode_rows;
}

Attention::Attention(ThreadPool& pool, size_t rows, float* scratch)
    : pool_(pool), turns_{scratch, max_head_size}, partials_(turns_[rows]), tiles_(pool.thread_count()) {}

float* Attention::partial(const AttentionConfig& config, int row, int head, int split) const {
  return partials_ + ((split * max_decode_rows + row) * config.head_count + head) * partial_floats(config);
}

void Attention::find_turns(const Call& call) {
  const AttentionLayer& layer = call.layer;
  if (turned_by_ == layer.rotary_frequencies) return;
  turned_by_ = layer.rotary_frequencies;
  const int pairs = layer.config.rotary.dimensions / 2;
  for_each_row(pool_, call.step.rows.size(), max_head_size, [&](size_t row) {
    for (int pair = 0; pair < pairs; ++pair) {
      const double angle = static_cast<double>(call.step.rows[row].rotary_position[pair % 3]) * turned_by_[pair];
      turns_[row][pair] = static_cast<float>(std::cos(angle) * layer.rotary_gain);
      turns_[row][pairs + pair] = static_cast<float>(std::sin(angle) * layer.rotary_gain);
    }
  });
}

void Attention::fill_cache(const Call& call, const Task& task) const {
  const AttentionLayer& layer = call.layer;
  const int head_size = layer.config.head_size;
  const Run& run = *task.run;
  const KvBlocks blocks(layer, run, task.kv_head, run.length + task.first_row);
  KvVector vector;
  for (int place = task.first_row; place < task.first_row + task.row_count; ++place) {
    const int row = run.first_row + place;
    const auto put = [&](const KvBlock& block, float* head) {
      kernels_.change_basis(head, head_size, block.bits, 1);
      kernels_.encode(head, head_size, block.bits, vector);
      block.put((run.length + place) % block_tokens, vector);
    };
    const size_t column = static_cast<size_t>(task.kv_head) * head_size;
    kernels_.position(call.keys[row] + column, layer.config, layer.key_norm, call.epsilon, turns_[row]);
    put(blocks.keys, call.keys[row] + column);
    put(blocks.values, call.values[row] + column);
  }
}

void Attention::start_tile(const Call& call, const Task& task, AttentionTile& tile) const {
  const AttentionLayer& layer = call.layer;
  const int head_size = layer.config.head_size;
  const int group = group_size(layer.config);
  const int count = task.row_count * group;
  for (int query = 0; query < count; ++query) {
    const int row = task.run->first_row + task.first_row + query / group;
    float* head = &tile.queries[static_cast<size_t>(query) * head_size];
    std::copy_n(query_of(call, row, task.kv_head * group + query % group), head_size, head);
    kernels_.position(head, layer.config, layer.query_norm, call.epsilon, turns_[row]);
    kernels_.change_basis(head, head_size, layer.format.key_bits, 1 / std::sqrt(static_cast<float>(head_size)));
  }
  std::fill_n(tile.sums.begin(), count * head_size, 0.0F);
  std::fill_n(tile.peaks.begin(), count, std::numeric_limits<float>::lowest());
  std::fill_n(tile.totals.begin(), count, 0.0F);
}

// A row of a tree must meet its ancestors where they will lie once they are committed, or its sums would differ then.
void Attention::pass_block(const Call& call, const Task& task, int start, AttentionTile& tile) const {
  const Run& run = *task.run;
  const int group = group_size(call.layer.config);
  const KvBlocks blocks(call.layer, run, task.kv_head, start);
  int rows_in_order = 0;
  for (int index = 0; index < task.row_count; ++index) {
    const int depth =
        start + block_tokens <= run.length ? task.first_row + index : depth_of(call.step, run, task.first_row + index);
    const int visible = std::clamp(run.length + depth + 1 - start, 0, block_tokens);
    std::fill_n(tile.visible.begin() + static_cast<ptrdiff_t>(index) * group, group, visible);
    if (depth == task.first_row + index) {
      ++rows_in_order;
    } else if (visible > 0) {
      const KvBlocks path(call.layer, tile.reordered.data());
      std::memcpy(path.keys.bytes, blocks.keys.bytes, blocks.size());
      int row = task.first_row + index;
      for (int position = run.length + depth; position >= start && run.length + row != position; --position) {
        if (position < start + block_tokens) {
          path.copy_token(position, KvBlocks(call.layer, run, task.kv_head, run.length + row), run.length + row);
        }
        row = call.step.rows[run.first_row + row].parent;
      }
      kernels_.attend(tile, index * group, group, path);
    }
  }
  if (rows_in_order > 0) kernels_.attend(tile, 0, rows_in_order * group, blocks);
}

void Attention::finish_head(const Call& call, int row, int head, float total) const {
  const AttentionConfig& config = call.layer.config;
  float* output = output_of(call, row, head);
  kernels_.change_basis(output, config.head_size, call.layer.format.value_bits, 1 / total);
  if (config.gated) kernels_.gate(output, query_of(call, row, head) + config.head_size, config.head_size);
}

void Attention::run_task(const Call& call, const Task& task, AttentionTile& tile) const {
  const AttentionConfig& config = call.layer.config;
  const bool decoding = call.step.kind == StepKind::decode;
  const int end = task.run->length + task.first_row + task.row_count;
  start_tile(call, task, tile);
  for (int page = task.split * page_tokens; page < end; page += (decoding ? max_splits : 1) * page_tokens) {
    for (int start = page; start < std::min(end, page + page_tokens); start += block_tokens)
      pass_block(call, task, start, tile);
  }
  const int group = group_size(config);
  for (int query = 0; query < task.row_count * group; ++query) {
    const int row = task.run->first_row + task.first_row + query / group;
    const int head = task.kv_head * group + query % group;
    float* target = decoding ? partial(config, row, head, task.split) : output_of(call, row, head);
    std::copy_n(&tile.sums[static_cast<size_t>(query) * config.head_size], config.head_size, target);
    if (decoding) {
      target[config.head_size] = tile.peaks[query];
      target[config.head_size + 1] = tile.totals[query];
    } else {
      finish_head(call, row, head, tile.totals[query]);
    }
  }
}

// A split that a row sees nothing of has the lowest peak, and so adds exactly nothing.
void Attention::merge_splits(const Call& call, const Run& run, int row) const {
  const AttentionConfig& config = call.layer.config;
  const int splits = split_count(call.step, run);
  for (int head = 0; head < config.head_count; ++head) {
    float peak = std::numeric_limits<float>::lowest();
    for (int split = 0; split < splits; ++split)
      peak = std::max(peak, partial(config, row, head, split)[config.head_size]);
    float* output = output_of(call, row, head);
    std::fill_n(output, config.head_size, 0.0F);
    float total = 0;
    for (int split = 0; split < splits; ++split) {
      const float* part = partial(config, row, head, split);
      const float share = std::exp(part[config.head_size] - peak);
      total += share * part[config.head_size + 1];
      add_scaled(share, part, config.head_size, output);
    }
    finish_head(call, row, head, total);
  }
}

void Attention::attend(const Call& call) {
  const AttentionConfig& config = call.layer.config;
  if (config.head_size % block_tokens != 0 || config.head_size > max_head_size ||
      group_size(config) > max_tile_queries) {
    fail("attention with {} heads of {} to a KV head is not supported", group_size(config), config.head_size);
  }
  find_turns(call);

  tasks_.clear();
  for (const Run& run : call.step.runs) {
    for (int row = 0, count = 0; row < run.row_count; row += count) {
      count = std::min(block_tokens - (run.length + row) % block_tokens, run.row_count - row);
      for (int head = 0; head < config.kv_head_count; ++head) tasks_.push_back({&run, head, row, count, 0});
    }
  }
  pool_.for_each(tasks_.size(), [&](size_t index, int) { fill_cache(call, tasks_[index]); });
  if (call.outputs.data == nullptr) return;

  // The last rows see the most, so they start first.
  tasks_.clear();
  const int tile_rows = max_tile_queries / group_size(config);
  for (const Run& run : call.step.runs) {
    for (int row = round_up(run.row_count, tile_rows) - tile_rows; row >= 0; row -= tile_rows) {
      for (int part = 0; part < split_count(call.step, run) * config.kv_head_count; ++part) {
        tasks_.push_back({&run, part % config.kv_head_count, row, std::min(tile_rows, run.row_count - row),
                          part / config.kv_head_count});
      }
    }
  }
  pool_.for_each(tasks_.size(), [&](size_t index, int thread) { run_task(call, tasks_[index], tiles_[thread]); });
  if (call.step.kind != StepKind::decode) return;

  const size_t width = static_cast<size_t>(config.head_count) * config.head_size;
  for (const Run& run : call.step.runs) {
    for_each_row(pool_, run.row_count, width,
                 [&](size_t row) { merge_splits(call, run, run.first_row + static_cast<int>(row)); });
  }
}

void Attention::settle(const Step& step, const AttentionLayer& first, int layer_count) {
  pool_.for_each(layer_count, [&](size_t index, int) {
    AttentionLayer layer = first;
    layer.pages.base += index * kv_page_bytes(layer.config, layer.format);
    for (const Run& run : step.runs) {
      const int path_length = static_cast<int>(run.accepted.size());
      for (int depth = 0; depth < path_length; ++depth) {
        const int position = run.length - path_length + depth;
        const int source = run.length - path_length + run.accepted[depth];
        for (int head = 0; source != position && head < layer.config.kv_head_count; ++head) {
          KvBlocks(layer, run, head, position).copy_token(position, KvBlocks(layer, run, head, source), source);
        }
      }
    }
  });
}

}  // namespace pergola::cpu

#include "backend/cpu/workspace.h"

#include <algorithm>

#include "backend/cpu/attention/attention.h"
#include "backend/cpu/entry.h"
#include "backend/cpu/mixture.h"

namespace pergola::cpu {
namespace {

constexpr int max_siblings = 4;

// An odd number of cache lines, so that a column's rows spread over the cache's sets.
size_t stride_for(size_t width) { return round_up<size_t>(width, hadamard_width) + row_multiple; }

size_t operand_width(const ModelConfig& config) {
  return std::max({2 * config.hidden_size, config.feed_forward_size,
                   config.attention.head_count * config.attention.head_size,
                   config.delta.value_head_count * delta_head_size});
}

size_t product_width(const ModelConfig& config) {
  const AttentionConfig& attention = config.attention;
  const DeltaConfig& delta = config.delta;
  const int attention_heads = attention.head_count * (attention.gated ? 2 : 1) + 2 * attention.kv_head_count;
  const int delta_width =
      2 * (delta.key_head_count + delta.value_head_count) * delta_head_size + 2 * delta.value_head_count;
  return std::max({config.hidden_size, 2 * config.feed_forward_size, attention_heads * attention.head_size, delta_width,
                   config.experts.count + 1}) +
         max_siblings * hadamard_width;
}

}  // namespace

Workspace::Workspace(const WorkspaceShape& shape, std::byte* memory)
    : row_count(std::max(shape.prefill_rows, max_decode_rows)) {
  const ModelConfig& config = shape.config;
  const auto take = [&](size_t size) {
    std::byte* start = memory == nullptr ? nullptr : memory + bytes;
    bytes += round_up(size, allocation_alignment);
    return start;
  };
  const auto take_floats = [&](size_t count) { return reinterpret_cast<float*>(take(count * sizeof(float))); };
  const auto take_rows = [&](size_t rows, size_t stride) { return Rows{take_floats(rows * stride), stride}; };

  embeddings = take_rows(row_count, config.hidden_size);
  residual = take_rows(row_count, config.hidden_size);
  emitted = take_rows(row_count, config.hidden_size);
  operand = take_rows(row_count, stride_for(operand_width(config)));
  products = take_rows(row_count, stride_for(product_width(config)));
  logits = take_rows(shape.has_head ? max_decode_rows : 0, stride_for(config.vocabulary_size));
  const size_t quantized_bytes =
      std::max({row_count * max_siblings * max_operand_bytes(config.hidden_size),
                row_count * max_operand_bytes(operand_width(config)), Mixture::operand_bytes(config, row_count)});
  if (std::byte* start = take(quantized_bytes)) quantized_operand = {start, quantized_bytes};
  attention_scratch = take_floats(Attention::scratch_floats(config.attention, row_count));
  mixture_scratch = take_floats(Mixture::scratch_floats(config, row_count));
  if (std::byte* start = take(shape.tower_bytes)) tower = {start, shape.tower_bytes};
}

size_t footprint(const WorkspaceShape& shape) { return Workspace(shape, nullptr).bytes; }

}  // namespace pergola::cpu

#include "convert/blocks.h"

#include <algorithm>
#include <map>
#include <tuple>

#include "backend/layout.h"
#include "convert/algebra.h"
#include "formats/tensor_list.h"

namespace pergola::convert {

std::vector<Group> list_groups(const ModelConfig& config) {
  std::map<std::tuple<int, bool, bool>, Group> sorted;
  visit_trunk_tensors(config, [&](const TensorSpec& spec) {
    if (spec.role != TensorRole::projection) return;
    const int block = 2 * spec.layer + (spec.leaf.starts_with("mlp.") ? 1 : 0);
    const bool ends =
        spec.leaf.ends_with(".o_proj") || spec.leaf.ends_with(".out_proj") || spec.leaf.ends_with(".down_proj");
    const bool is_routed = spec.expert >= 0;
    Group& group = sorted.try_emplace({block, ends, is_routed}, Group{block, ends}).first->second;
    group.matrices.push_back({spec.name(), is_routed ? spec.expert : is_mixer(block) ? 0 : config.experts.count});
    group.weight_count += padded(spec.outputs) * padded(spec.inputs);
  });
  std::vector<Group> groups;
  for (auto& [key, group] : sorted) groups.push_back(std::move(group));
  return groups;
}

size_t widest_input(const ModelConfig& config) {
  return std::max({config.hidden_size, config.feed_forward_size,
                   config.attention.head_count * config.attention.head_size,
                   config.delta.value_head_count * delta_head_size});
}

std::string block_norm_name(int block) {
  return "layers." + std::to_string(block / 2) + (is_mixer(block) ? ".input_layernorm" : ".post_attention_layernorm");
}

}  // namespace pergola::convert

#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "formats/model_config.h"

// How the trunk's matrices are grouped. Layer i's mixer is block 2i, and its feed-forward is block 2i + 1.
namespace pergola::convert {

struct BlockMatrix {
  std::string name;
  int expert = 0;  // As the watcher counts them: the shared one is the last, and 0 stands for none too.
};

// Matrices that share a rate: siblings run fastest so, and a layer's routed experts must.
struct Group {
  int block = 0;
  bool ends_block = false;  // Output or down projections; the others read the block's normed input.
  std::vector<BlockMatrix> matrices;
  size_t weight_count = 0;  // With padding.
};

// In the order of the blocks, and in each with those that end it last.
std::vector<Group> list_groups(const ModelConfig& config);

constexpr bool is_mixer(int block) { return block % 2 == 0; }
inline int block_count(const ModelConfig& config) { return 2 * static_cast<int>(config.layers.size()); }
std::string block_norm_name(int block);
// Of the trunk's matrices, short of the experts.
size_t widest_input(const ModelConfig& config);

}  // namespace pergola::convert

#pragma once

#include <span>
#include <string>
#include <vector>

#include "model/model.h"

namespace pergola::testing {

struct ProbeOptions {
  std::vector<DeviceKind> devices;  // The layers are divided evenly; the first two share one.
  KvFormat kv_format;
  int context = 512;
  bool eight_bit_prefill = true;
  std::string draft_location;
  int offloaded_layers = 0;           // Their experts go to a CPU back end.
  std::vector<double> tensor_shares;  // If given, each device has its share of every layer instead.
  bool peer_access = true;
  // If not 0, prefills of so many rows run the offloaded experts, or else the first device's feed-forward blocks, on
  // the later devices.
  int streaming_rows = 0;
  int cached_experts = 0;  // If not 0, a GPU keeps only so many for each layer.
};

// A model with one sequence, run in each of the ways in which it can be. Results are [token][vocabulary] logits.
class Probe {
 public:
  Probe(const std::string& location, const ProbeOptions& options);

  int width() const { return model_.config().vocabulary_size; }
  std::vector<size_t> planned_bytes() const;
  std::vector<size_t> allocated_bytes() const { return model_.allocated_bytes(); }

  std::vector<float> by_prefill(std::span<const Token> tokens, int chunk_rows);
  // With more than one token in a step, each is the second child of the one before, after a wrong draft.
  std::vector<float> by_steps(std::span<const Token> tokens, int tokens_per_step);
  // Row i is the MTP layer's, from state i and token i + 1.
  std::vector<float> by_draft_head(std::span<const Token> tokens);

 private:
  void read_logits(size_t rows, std::vector<float>& logits);

  ModelFiles files_;
  PoolShape pools_;
  std::vector<Placement> placements_;
  Model model_;
  std::vector<int32_t> pages_;
};

}  // namespace pergola::testing

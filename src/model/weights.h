#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "backend/footprint.h"
#include "model/model_files.h"
#include "model/shards/shard.h"

namespace pergola {

// Where weights go. One walk over the checkpoint serves loading and counting, so that they cannot disagree.
class WeightStore {
 public:
  virtual ~WeightStore() = default;
  virtual const Projection* add(std::span<const Matrix> matrices) = 0;
  virtual const Experts* add(const ExpertMatrices& matrices) = 0;
  virtual const float* add(std::span<const float> values) = 0;
  // Whether it needs the matrices' bytes, or only their types and sizes.
  virtual bool reads_bytes() const = 0;
};

// Loads weights onto a back end, and owns them.
class DeviceWeights final : public WeightStore {
 public:
  explicit DeviceWeights(Backend& backend) : backend_(backend) {}
  const Projection* add(std::span<const Matrix> matrices) override;
  const Experts* add(const ExpertMatrices& matrices) override;
  const float* add(std::span<const float> values) override;
  bool reads_bytes() const override { return true; }

 private:
  Backend& backend_;
  std::vector<std::unique_ptr<Projection>> projections_;
  std::vector<std::unique_ptr<Experts>> experts_;
};

// Of `attention` and `delta`, `kind` says which is set. Their caches and states are the stage's to fill in.
struct MixerBlock {
  Mixer kind = Mixer::attention;
  const float* norm = nullptr;
  const Projection* input = nullptr;
  const Projection* output = nullptr;
  AttentionLayer attention;
  DeltaLayer delta;
};

struct FeedForwardBlock {
  const float* norm = nullptr;
  const Projection* gate_up = nullptr;
  const Projection* down = nullptr;
  const Experts* experts = nullptr;  // In place of the last two.
};

struct Head {
  const float* norm = nullptr;
  const Projection* projection = nullptr;
};

struct DraftHead {
  const float* embedding_norm = nullptr;
  const float* state_norm = nullptr;
  const Projection* join = nullptr;
  MixerBlock mixer;
  FeedForwardBlock feed_forward;
  const float* norm = nullptr;
};

// A shard that has none of the mixer's heads gets a block without weights.
MixerBlock load_mixer(WeightStore& store, const ModelFiles& files, int layer, const std::optional<Shard>& shard);
FeedForwardBlock load_feed_forward(WeightStore& store, const ModelFiles& files, int layer,
                                   const std::optional<Shard>& shard, bool caches_experts = false);
Head load_head(WeightStore& store, const ModelFiles& files);
DraftHead load_draft_head(WeightStore& store, const ModelFiles& files);

struct WeightCost {
  size_t bytes = 0;       // On the device.
  size_t read_bytes = 0;  // For one token: of the routed experts, only the chosen count.
  double multiplications = 0;
  CachingCost caching;  // Of its routed experts.

  WeightCost& operator+=(const WeightCost& other);
};

struct ModelCost {
  std::vector<WeightCost> mixers, feed_forwards;  // By layer.
  WeightCost head;
  WeightCost draft;
  size_t tower_bytes = 0;
};

// For WorkspaceShape::tower_bytes.
size_t measure_tower(const ModelFiles& files, DeviceKind kind);
ModelCost measure_weights(const ModelFiles& files, DeviceKind kind, const std::optional<Shard>& shard = std::nullopt);

// The angle per position of each rotated pair, and the gain on its sine and cosine.
std::vector<float> rotary_frequencies(const RotaryConfig& config);
float rotary_gain(const RotaryConfig& config);

}  // namespace pergola

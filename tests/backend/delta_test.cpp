#include "backend/oracles/delta.h"

#include <algorithm>
#include <numeric>
#include <random>

#include "backend/harness.h"

namespace pergola::testing {
namespace {

using Parents = std::vector<int>;
using Path = std::vector<uint8_t>;

// Inputs, chunks and operands are rounded to half precision, at 2^-11 each time.
constexpr double tolerance = 0.003;
// The rounding of EXL3's byte operands, on both sides of the layer.
constexpr double byte_tolerance = 0.04;

constexpr DeltaConfig grouped = {.key_head_count = 2, .value_head_count = 6};
constexpr DeltaConfig tiled = {.key_head_count = 2, .value_head_count = 4, .tiled_heads = true};
constexpr DeltaConfig unshared = {.key_head_count = 2, .value_head_count = 2};

Parents chain(int count) {
  Parents parents(count);
  std::iota(parents.begin(), parents.end(), -1);
  return parents;
}

Path path_to(const Parents& parents, int row) {
  Path path;
  for (; row >= 0; row = parents[row]) path.insert(path.begin(), row);
  return path;
}

// In depth-first order, and now and then with several roots.
Parents random_tree(int count, std::mt19937& random) {
  Parents parents = {-1};
  while (std::ssize(parents) < count) {
    int parent = static_cast<int>(parents.size()) - 1;
    while (parent >= 0 && random() % 5 < 2) parent = parents[parent];
    parents.push_back(parent);
  }
  return parents;
}

// One sequence's part of a step.
struct Branches {
  int slot = 0;
  Parents parents;
  std::vector<float> embeddings;
  Path accepted;
};

// A DeltaNet sublayer on a back end, beside an oracle for each slot.
class Layer {
 public:
  Layer(DeviceKind kind, const DeltaConfig& config, WeightFormat format = {})
      : weights_(config, 1),
        rig_(kind, shape_with(config)),
        inputs_{random_matrix(format, weights_.channel_count(), hidden_size, 2),
                random_matrix(format, weights_.output_count(), hidden_size, 3),
                random_matrix({}, config.value_head_count, hidden_size, 4),
                random_matrix({}, config.value_head_count, hidden_size, 5)},
        output_(random_matrix(format, hidden_size, weights_.output_count(), 6)),
        first_(rig_.load({inputs_[0], inputs_[1], inputs_[2], inputs_[3]})),
        last_(rig_.load({output_})),
        layer_{.config = config,
               .convolution = rig_.upload(weights_.convolution),
               .decay = rig_.upload(weights_.decay),
               .time_bias = rig_.upload(weights_.time_bias),
               .norm = rig_.upload(weights_.norm),
               .states = slots(delta_state_bytes),
               .logs = slots(delta_log_bytes)},
        sequences_(slot_count, {.committed = DeltaOracle(weights_)}) {}

  std::vector<float> embeddings(size_t row_count) { return random_values(row_count * hidden_size, ++seed_); }

  // Both return what the sublayer adds to the rows.
  std::vector<float> decode(const std::vector<Branches>& parts) { return run(StepKind::decode, parts); }
  std::vector<float> prefill(int slot, const std::vector<float>& rows) {
    return run(StepKind::prefill, {{slot, chain(static_cast<int>(rows.size()) / hidden_size), rows}});
  }

  void settle(const std::vector<Branches>& parts) {
    describe(parts);
    rig_.run({.kind = StepKind::settle, .runs = runs_}, {}, [&] { rig_->settle(layer_); });
  }

  // The greatest relative error of any row so far, over that row's condition number.
  double error() const { return error_; }

  static std::vector<float> row(const std::vector<float>& rows, ptrdiff_t index, ptrdiff_t count = 1) {
    return {rows.begin() + index * hidden_size, rows.begin() + (index + count) * hidden_size};
  }

 private:
  static constexpr int hidden_size = 256;
  static constexpr int slot_count = 8;

  struct Sequence {
    DeltaOracle committed;
    std::vector<DeltaOracle> verified;  // After each row of the last decode step.
    int length = 0;
  };

  static WorkspaceShape shape_with(const DeltaConfig& config) {
    WorkspaceShape shape = small_shape();
    shape.config.hidden_size = hidden_size;
    shape.config.delta = config;
    shape.slot_count = slot_count;
    return shape;
  }

  Strided slots(size_t head_bytes) {
    const size_t stride = head_bytes * weights_.config.value_head_count + allocation_alignment;
    return {rig_->allocate(stride * slot_count), stride};
  }

  // Also commits the oracles' accepted paths.
  void describe(const std::vector<Branches>& parts) {
    static constexpr std::array<int32_t, 16> pages = {};
    runs_.clear();
    rows_.clear();
    for (const Branches& part : parts) {
      Sequence& sequence = sequences_[part.slot];
      if (!part.accepted.empty()) sequence.committed = sequence.verified.at(part.accepted.back());
      sequence.length += static_cast<int>(part.accepted.size());
      runs_.push_back({.slot = part.slot,
                       .first_row = static_cast<int>(rows_.size()),
                       .row_count = static_cast<int>(part.parents.size()),
                       .length = sequence.length,
                       .pages = pages,
                       .accepted = part.accepted});
      for (const int parent : part.parents) rows_.push_back({.parent = parent});
    }
  }

  // Appends the oracle's operand and condition number for each row.
  void predict(StepKind kind, const Branches& part, std::vector<double>& operands, std::vector<double>& conditions) {
    DeltaProducts products;
    for (size_t i = 0; i < products.size(); ++i)
      products.at(i) = rig_.expected_products(inputs_.at(i), part.embeddings);
    Sequence& sequence = sequences_[part.slot];
    sequence.verified.clear();
    for (size_t index = 0; index < part.parents.size(); ++index) {
      const int parent = part.parents[index];
      if (kind == StepKind::decode) {
        sequence.verified.push_back(parent < 0 ? sequence.committed : sequence.verified[parent]);
      } else {
        ++sequence.length;
      }
      DeltaOracle& oracle = kind == StepKind::decode ? sequence.verified.back() : sequence.committed;
      const std::vector<double> operand = oracle.advance(products, index);
      operands.insert(operands.end(), operand.begin(), operand.end());
      conditions.push_back(oracle.condition());
    }
  }

  std::vector<float> run(StepKind kind, const std::vector<Branches>& parts) {
    describe(parts);
    std::vector<float> rows;
    std::vector<double> operands;
    std::vector<double> conditions;
    for (const Branches& part : parts) {
      rows.insert(rows.end(), part.embeddings.begin(), part.embeddings.end());
      predict(kind, part, operands, conditions);
    }
    // Under one program number, so that recordings are replayed on other trees.
    std::vector<float> added = rig_.sublayer(
        {.kind = kind, .runs = runs_, .rows = rows_}, rows, first_, [&] { rig_->recur(first_, layer_, last_); }, last_,
        0);
    const std::vector<double> expected = multiplied(output_, operands);
    for (ptrdiff_t index = 0; index < std::ssize(conditions); ++index) {
      const auto expected_row = std::span(expected).subspan(index * hidden_size, hidden_size);
      error_ = std::max(error_, relative_error(row(added, index), expected_row) / conditions[index]);
    }
    return added;
  }

  DeltaWeights weights_;
  Rig rig_;
  std::array<OwnedMatrix, 4> inputs_;
  OwnedMatrix output_;
  const Projection& first_;
  const Projection& last_;
  DeltaLayer layer_;
  std::vector<Sequence> sequences_;
  std::vector<Run> runs_;
  std::vector<Row> rows_;
  uint64_t seed_ = 100;
  double error_ = 0;
};

constexpr WeightFormat rotated = {.type = TensorType::exl3, .half_bits = 8};

// Steps of random trees in several slots, each committing a random path of the one before.
void decode_random_trees(Layer& layer, int step_count, uint32_t seed) {
  std::mt19937 random(seed);
  std::vector<Branches> parts = {{.slot = 5}, {.slot = 0}, {.slot = 2}};
  for (int step = 0; step < step_count; ++step) {
    for (Branches& part : parts) {
      part.accepted = path_to(part.parents, static_cast<int>(random() % (part.parents.size() + 1)) - 1);
      part.parents = random_tree(static_cast<int>(1 + random() % max_tree_rows), random);
      part.embeddings = layer.embeddings(part.parents.size());
    }
    layer.decode(parts);
  }
}

class Delta : public BackendTest {};

TEST_P(Delta, TreesMatchTheOracleInEveryHeadOrder) {
  for (const DeltaConfig& config : {grouped, tiled, unshared}) {
    Layer layer(kind(), config);
    decode_random_trees(layer, 5, config.value_head_count);
    EXPECT_LT(layer.error(), tolerance) << config.value_head_count << " value heads";
  }
}

TEST_P(Delta, PrefillsOfAnyLengthMatchTheOracleAndContinueEachOther) {
  for (const DeltaConfig& config : {grouped, tiled, unshared}) {
    Layer layer(kind(), config);
    for (const int count : {1, 2, 33, 1, 3, 32, 31, 130}) {
      layer.prefill(2, layer.embeddings(count));
      EXPECT_LT(layer.error(), tolerance) << config.value_head_count << " value heads, " << count << " rows";
    }
    decode_random_trees(layer, 1, 1);
    EXPECT_LT(layer.error(), tolerance);
  }
}

TEST_P(Delta, ARepeatedTokenKeepsAChunkAccurate) {
  // Equal keys make the chunk's triangle as dense as it can be.
  Layer layer(kind(), tiled);
  const std::vector<float> token = layer.embeddings(1);
  std::vector<float> rows;
  for (int i = 0; i < 100; ++i) rows.insert(rows.end(), token.begin(), token.end());
  layer.prefill(0, rows);
  EXPECT_LT(layer.error(), tolerance);
}

TEST_P(Delta, ChunksAgreeWithSteps) {
  Layer layer(kind(), grouped);
  constexpr int step_count = 6;
  const std::vector<float> rows = layer.embeddings(size_t{step_count} * max_tree_rows);
  const std::vector<float> chunked = layer.prefill(0, rows);
  const Parents parents = chain(max_tree_rows);
  for (ptrdiff_t step = 0; step < step_count; ++step) {
    const auto part = [&](const std::vector<float>& all) {
      return Layer::row(all, step * max_tree_rows, max_tree_rows);
    };
    const std::vector<float> stepped =
        layer.decode({{1, parents, part(rows), step == 0 ? Path() : path_to(parents, max_tree_rows - 1)}});
    EXPECT_LT(relative_error(stepped, widen(part(chunked))), tolerance) << "step " << step;
  }
}

TEST_P(Delta, RotatedWeightsMatchTheOracle) {
  Layer layer(kind(), grouped, rotated);
  layer.prefill(0, layer.embeddings(150));
  layer.prefill(2, layer.embeddings(9));
  decode_random_trees(layer, 2, 1);
  EXPECT_LT(layer.error(), byte_tolerance);
}

TEST_P(Delta, ARowIsTheSameInATreeAsAloneAfterItsAncestors) {
  for (const WeightFormat format : {WeightFormat{}, rotated}) {
    Layer layer(kind(), tiled, format);
    const Parents parents = {-1, 0, 1, 2, 3, 4, 3, 1, 7, 8, 7, 0, 11, -1, 13, 14};
    const std::vector<float> prompt = layer.embeddings(5);
    const std::vector<float> rows = layer.embeddings(parents.size());
    layer.prefill(0, prompt);
    const std::vector<float> step =
        layer.decode({{7, chain(3), layer.embeddings(3)}, {0, parents, rows}, {6, chain(16), layer.embeddings(16)}});
    const std::vector<float> together = Layer::row(step, 3, max_tree_rows);
    int slot = 0;
    for (const int leaf : {5, 6, 9, 12, 15}) {
      layer.prefill(++slot, prompt);
      Path accepted;
      for (const int index : path_to(parents, leaf)) {
        EXPECT_EQ(layer.decode({{slot, chain(1), Layer::row(rows, index), accepted}}), Layer::row(together, index))
            << "row " << index;
        accepted = {0};
      }
    }
    // Slot 3 has walked to row 9 one token at a time.
    const std::vector<float> next = layer.embeddings(1);
    EXPECT_EQ(layer.decode({{0, chain(1), next, path_to(parents, 9)}}), layer.decode({{3, chain(1), next, {0}}}));
  }
}

TEST_P(Delta, SettlingIsTheSameAsFoldingInTheNextStep) {
  Layer layer(kind(), grouped);
  const Parents parents = {-1, 0, 0, 2, 3, 4};
  const std::vector<float> rows = layer.embeddings(parents.size());
  const std::vector<float> next = layer.embeddings(2);
  int slot = 0;
  for (const int last : {-1, 1, 5}) {
    const Path accepted = path_to(parents, last);
    layer.decode({{slot, parents, rows}, {slot + 1, parents, rows}});
    layer.settle({{.slot = 7}, {.slot = slot, .accepted = accepted}});
    EXPECT_EQ(layer.decode({{slot, chain(2), next}}), layer.decode({{slot + 1, chain(2), next, accepted}}));
    layer.settle({{.slot = slot, .accepted = {0}}});
    layer.prefill(slot, layer.embeddings(4));
    slot += 2;
  }
  EXPECT_LT(layer.error(), tolerance);
}

ON_EVERY_BACKEND(Delta);

}  // namespace
}  // namespace pergola::testing

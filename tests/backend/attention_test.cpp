#include "backend/oracles/attention.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "backend/harness.h"
#include "core/numeric.h"

namespace pergola::testing {
namespace {

constexpr AttentionConfig qwen(int heads, int kv_heads) {
  return {heads, kv_heads, 256, true, {.dimensions = 64, .base = 1e7}};
}
constexpr AttentionConfig llama(int heads, int kv_heads, int head_size, bool adjacent_pairs) {
  return {heads, kv_heads, head_size, false, {.dimensions = head_size, .base = 1e5, .adjacent_pairs = adjacent_pairs}};
}

constexpr int vocabulary = 61;
constexpr int layer_count = 2;
constexpr int prefill_rows = 640;

// What a sequence brings to a decode step.
struct Tree {
  int slot = 0;
  std::vector<int> tokens;
  std::vector<int> parents;  // Empty for a chain.
};

std::vector<int> random_tokens(int count, uint64_t seed) {
  std::vector<int> tokens(count);
  for (int i = 0; i < count; ++i) tokens[i] = static_cast<int>(random_bits(seed, i) % vocabulary);
  return tokens;
}

// In depth-first order.
Tree random_tree(int slot, int rows, uint64_t seed) {
  Tree tree = {slot, random_tokens(rows, seed), {-1}};
  for (int row = 1; row < rows; ++row) {
    int parent = row - 1;
    while (parent > 0 && random_bits(seed + row, parent) % 3 == 0) parent = tree.parents[parent];
    tree.parents.push_back(parent);
  }
  return tree;
}

std::vector<uint8_t> path_to(const Tree& tree, int row) {
  std::vector<uint8_t> path;
  for (; row >= 0; row = tree.parents.empty() ? row - 1 : tree.parents[row]) path.insert(path.begin(), row);
  return path;
}

// One attention layer on a back end, beside the oracle. Its pages are scattered, start out as NaNs, and hold another
// layer in front. Rows are tokens of a small vocabulary, so that the oracle multiplies each only once.
class Sequences {
 public:
  using Output = std::vector<float>;

  Sequences(DeviceKind kind, const AttentionConfig& config, KvFormat format, int slot_count, int context)
      : width_(config.head_count * config.head_size),
        rig_(kind, shape_of(config, format, slot_count, context)),
        embeddings_(random_values(static_cast<size_t>(vocabulary) * width_, 1)),
        sequences_(slot_count) {
    load_weights(config);
    make_layer(config, format);
    const int pages_each = divide_up(context, page_tokens);
    std::vector<int32_t> pages(static_cast<size_t>(slot_count) * pages_each);
    std::iota(pages.begin(), pages.end(), 0);
    std::ranges::sort(pages, {}, [](int page) { return random_bits(2, page); });
    for (size_t i = 0; i < pages.size(); ++i) sequences_[i / pages_each].pages.push_back(pages[i]);
    const size_t stride = layer_count * kv_page_bytes(config, format);
    first_pages_ = {rig_->allocate(stride * pages.size()), stride};
    rig_->upload(first_pages_.base, std::vector(stride * pages.size(), std::byte{0xFF}));
    layer_.pages = {first_pages_.base + kv_page_bytes(config, format), stride};
  }

  // Only fills the cache.
  void fill(int slot, const std::vector<int>& tokens) {
    for (auto first = tokens.begin(); first != tokens.end();) {
      const auto end = first + std::min<ptrdiff_t>(prefill_rows, tokens.end() - first);
      run(StepKind::prefill, {{slot, {first, end}}}, false);
      first = end;
    }
  }

  void prefill(int slot, const std::vector<int>& tokens) { run(StepKind::prefill, {{slot, tokens}}, true); }
  std::vector<Output> decode(const std::vector<Tree>& trees) { return run(StepKind::decode, trees, true); }

  // Commits the path to this row of the slot's last tree, in its next step.
  void accept(int slot, int row) {
    Sequence& sequence = sequences_[slot];
    sequence.accepted = path_to(sequence.tree, row);
    for (const uint8_t member : sequence.accepted) sequence.cached.push_back(sequence.drafted[member]);
  }

  // Commits it now, as a prefill needs.
  void settle(int slot) {
    const Run settled = run_of(slot, 0, 0);
    rig_.run({.kind = StepKind::settle, .runs = {&settled, 1}}, {}, [&] { settle_layers(); });
    sequences_[slot].accepted.clear();
  }

 private:
  struct Sequence {
    std::vector<int32_t> pages;
    std::vector<AttentionOracle::Cached> cached, drafted;
    Tree tree;
    std::vector<uint8_t> accepted;
  };

  WorkspaceShape shape_of(const AttentionConfig& config, KvFormat format, int slot_count, int context) const {
    WorkspaceShape shape = small_shape();
    shape.config.hidden_size = width_;
    shape.config.attention = config;
    shape.prefill_rows = prefill_rows;
    shape.slot_count = slot_count;
    shape.context = context;
    shape.kv_format = format;
    return shape;
  }

  // Each product is one of the inputs, which the back ends' matrix kernels round very little.
  void load_weights(const AttentionConfig& config) {
    const int kv_width = config.kv_head_count * config.head_size;
    const int sizes[] = {width_ * (config.gated ? 2 : 1), kv_width, kv_width};
    const auto inputs = normalized(widen(embeddings_), std::vector<float>(width_, 1), rig_.shape().config.norm_epsilon);
    std::vector<OwnedMatrix> matrices;
    for (int which = 0; which < 3; ++which) {
      std::vector<float> weights(static_cast<size_t>(sizes[which]) * width_);
      for (auto& token : products_) token[which].resize(sizes[which]);
      for (size_t output = 0; output < products_[0][which].size(); ++output) {
        const size_t input = random_bits(3 + which, output) % width_;
        weights[output * width_ + input] = 1;
        for (size_t token = 0; token < vocabulary; ++token)
          products_[token][which][output] = inputs[token * width_ + input];
      }
      matrices.push_back(matrix_of(weights, sizes[which], width_));
    }
    first_ = &rig_.load({matrices[0], matrices[1], matrices[2]});
    last_ = &rig_.load({identity_matrix(width_, width_)});
  }

  void make_layer(const AttentionConfig& config, KvFormat format) {
    oracle_ = {.config = config, .format = format, .gain = 1.125, .epsilon = rig_.shape().config.norm_epsilon};
    for (int i = 0; i < config.rotary.dimensions; i += 2) {
      oracle_.frequencies.push_back(
          static_cast<float>(std::pow(config.rotary.base, -1.0 * i / config.rotary.dimensions)));
    }
    layer_ = {.config = config,
              .rotary_frequencies = rig_.upload(oracle_.frequencies),
              .rotary_gain = 1.125,
              .format = format};
    if (!config.gated) return;
    // Large enough that a few keys take most of the weight, so that a wrong or missing one shows.
    oracle_.query_norm = random_values(config.head_size, 6, 0.3F, 2);
    oracle_.key_norm = random_values(config.head_size, 7, 0.2F, 1);
    layer_.query_norm = rig_.upload(oracle_.query_norm);
    layer_.key_norm = rig_.upload(oracle_.key_norm);
  }

  Run run_of(int slot, int first_row, int row_count) const {
    const Sequence& sequence = sequences_[slot];
    return {slot, first_row, row_count, static_cast<int>(sequence.cached.size()), sequence.pages, sequence.accepted};
  }

  void settle_layers() {
    AttentionLayer first = layer_;
    first.pages = first_pages_;
    rig_->settle(first, layer_count);
  }

  std::vector<Output> run(StepKind kind, const std::vector<Tree>& trees, bool attends) {
    std::vector<Run> runs;
    std::vector<Row> rows;
    std::vector<float> embeddings;
    for (const Tree& tree : trees) {
      runs.push_back(run_of(tree.slot, static_cast<int>(rows.size()), static_cast<int>(tree.tokens.size())));
      Sequence& sequence = sequences_[tree.slot];
      sequence.tree = tree;
      sequence.drafted.clear();
      for (int row = 0; const size_t token : tree.tokens) {
        const int depth = tree.parents.empty() ? row : static_cast<int>(path_to(tree, row).size()) - 1;
        const int position = runs.back().length + depth;
        rows.push_back(
            {tree.parents.empty() ? row - 1 : tree.parents[row], {position, 200'000 + position, position / 7}});
        sequence.drafted.push_back(
            oracle_.cache(products_[token][1], products_[token][2], rows.back().rotary_position));
        embeddings.insert(embeddings.end(), &embeddings_[token * width_], &embeddings_[token * width_] + width_);
        ++row;
      }
    }
    const auto mixer = [&] {
      if (kind == StepKind::decode) settle_layers();
      rig_->attend(*first_, layer_, attends ? last_ : nullptr);
    };
    const auto added = rig_.sublayer({.kind = kind, .runs = runs, .rows = rows}, embeddings, *first_, mixer, *last_,
                                     kind == StepKind::decode ? 1 : -1);
    std::vector<Output> outputs;
    for (auto row = added.begin(); row != added.end(); row += width_) outputs.emplace_back(row, row + width_);
    for (const Run& done : runs) {
      Sequence& sequence = sequences_[done.slot];
      if (attends) check(sequence, std::span(rows).subspan(done.first_row), std::span(outputs).subspan(done.first_row));
      if (kind == StepKind::prefill) std::ranges::move(sequence.drafted, std::back_inserter(sequence.cached));
      sequence.accepted.clear();
    }
    return outputs;
  }

  // A value near the edge of a cell may get either code. With inputs good to e, a share e / cell of the values is off
  // by a cell, and scores multiply the keys' error.
  double tolerance() const {
    const auto flips = [](int bits) { return bits == 16 ? 0 : std::sqrt(4e-4 * 4.6 / (1 << bits)); };
    return 4e-3 + 6 * flips(layer_.format.key_bits) + 2 * flips(layer_.format.value_bits);
  }

  // Of a long prefill, the first and last rows and a sample.
  void check(const Sequence& sequence, std::span<const Row> rows, std::span<const Output> outputs) const {
    const int count = static_cast<int>(sequence.tree.tokens.size());
    for (int row = 0; row < count; ++row) {
      if (count > max_tree_rows && row > 1 && row + 2 < count && row % 21 != 0) continue;
      std::vector<const AttentionOracle::Cached*> visible;
      for (const auto& token : sequence.cached) visible.push_back(&token);
      for (int seen = row; seen >= 0; seen = rows[seen].parent) visible.push_back(&sequence.drafted[seen]);
      const auto expected = oracle_.attend(products_[sequence.tree.tokens[row]][0], rows[row].rotary_position, visible);
      ASSERT_LT(relative_error(outputs[row], expected), tolerance())
          << "row " << row << " of " << count << " after " << sequence.cached.size() << " tokens";
    }
  }

  int width_;
  Rig rig_;
  std::vector<float> embeddings_;
  std::array<std::array<std::vector<double>, 3>, vocabulary> products_;
  const Projection* first_ = nullptr;
  const Projection* last_ = nullptr;
  AttentionOracle oracle_;
  AttentionLayer layer_;
  Strided first_pages_;
  std::vector<Sequence> sequences_;
};

std::string describe(const AttentionConfig& config, KvFormat format) {
  return std::to_string(config.head_count) + " / " + std::to_string(config.kv_head_count) + " heads of " +
         std::to_string(config.head_size) + ", bits " + std::to_string(format.key_bits) + "," +
         std::to_string(format.value_bits);
}

// Prefills and trees in turn, across the edge of a page.
void converse(DeviceKind kind, const AttentionConfig& config, KvFormat format) {
  SCOPED_TRACE(describe(config, format));
  Sequences sequences(kind, config, format, 1, 512);
  sequences.prefill(0, random_tokens(20, 0));
  sequences.prefill(0, random_tokens(130, 1));
  sequences.prefill(0, random_tokens(97, 2));
  for (const int rows : {16, 1, 9}) {
    sequences.decode({random_tree(0, rows, rows)});
    sequences.accept(0, rows - 1);
  }
  sequences.settle(0);
  sequences.prefill(0, random_tokens(3, 3));
}

class Attention : public BackendTest {};

TEST_P(Attention, MatchesTheOracleAtEveryCacheWidth) {
  for (const KvFormat format : {KvFormat{16, 16}, {8, 16}, {16, 8}, {7, 2}, {6, 4}, {5, 3}, {4, 5}, {3, 6}, {2, 7}}) {
    converse(kind(), qwen(4, 2), format);
  }
}

TEST_P(Attention, MatchesTheOracleForEveryShapeOfHead) {
  for (const AttentionConfig& config :
       {qwen(6, 1), llama(9, 3, 64, false), llama(2, 2, 64, true), llama(3, 1, 128, true), llama(16, 1, 128, false)}) {
    converse(kind(), config, {16, 16});
    converse(kind(), config, {7, 5});
  }
}

TEST_P(Attention, DecodesFromAnEmptyCache) {
  for (const KvFormat format : {KvFormat{16, 16}, {8, 8}}) {
    Sequences sequences(kind(), qwen(2, 1), format, 2, 256);
    for (int round = 0; round < 24; ++round) {
      const int rows = 1 + round * 7 % max_tree_rows;
      sequences.decode({random_tree(1, max_tree_rows, round), {0, random_tokens(rows, round)}});
      sequences.accept(0, rows - 1);
      sequences.accept(1, round % max_tree_rows);
    }
  }
}

// Deep enough that a GPU's splits take several chunks each, and that it expands a quantized cache in pieces.
TEST_P(Attention, ReadsALongCache) {
  for (const KvFormat format : {KvFormat{16, 16}, {8, 7}}) {
    Sequences sequences(kind(), qwen(2, 2), format, 1, 18'000);
    sequences.fill(0, random_tokens(8'100, 1));
    sequences.prefill(0, random_tokens(200, 2));
    if (on_gpu()) sequences.fill(0, random_tokens(9'400, 3));
    sequences.prefill(0, random_tokens(40, 4));
    const std::vector<int> tokens = random_tokens(9, 5);
    const auto in_chain = sequences.decode({{0, tokens}});
    sequences.accept(0, 7);
    EXPECT_TRUE(sequences.decode({{0, {tokens[8]}}})[0] == in_chain[8]);
  }
}

TEST_P(Attention, GivesARowTheSameBitsInATreeInCompanyAndAlone) {
  const std::pair<AttentionConfig, KvFormat> cases[] = {
      {qwen(6, 1), {16, 16}}, {qwen(4, 1), {6, 4}}, {llama(9, 3, 64, false), {5, 16}}};
  for (const auto& [config, format] : cases) {
    // The rows' older keys end on both sides of a chunk's edge, or their newest on both sides of a page's.
    for (const int length : {0, 9, 74, 251}) {
      SCOPED_TRACE(describe(config, format) + ", length " + std::to_string(length));
      Sequences sequences(kind(), config, format, 5, 512);
      for (const int slot : {0, 1, 2}) sequences.fill(slot, random_tokens(length, 1));
      sequences.fill(3, random_tokens(100, 2));
      const Tree tree = random_tree(0, max_tree_rows, 3 + length);
      const auto in_tree = sequences.decode({random_tree(3, 5, 4), tree, random_tree(4, max_tree_rows, 5)});

      const std::vector<uint8_t> path = path_to(tree, max_tree_rows - 1);
      Tree chain = {1};
      for (const int row : path) chain.tokens.push_back(tree.tokens[row]);
      const auto in_chain = sequences.decode({chain});
      for (size_t depth = 0; depth < path.size(); ++depth) {
        EXPECT_TRUE(in_chain[depth] == in_tree[5 + path[depth]]) << "depth " << depth;
        EXPECT_TRUE(in_chain[depth] == sequences.decode({{2, {chain.tokens[depth]}}})[0]) << "depth " << depth;
        sequences.accept(2, 0);
      }

      // However its tokens came to be committed, a sequence goes on alike.
      sequences.accept(0, max_tree_rows - 1);
      sequences.accept(1, static_cast<int>(path.size()) - 1);
      const std::vector<int> next = random_tokens(max_tree_rows, 6);
      const auto after = sequences.decode({{0, next}, {1, next}, {2, next}, {3, next}});
      for (int row = 0; row < 2 * max_tree_rows; ++row) EXPECT_TRUE(after[row] == after[row + max_tree_rows]) << row;
    }
  }
}

ON_EVERY_BACKEND(Attention);

}  // namespace
}  // namespace pergola::testing

#include "backend/cpu/vision/tower.h"

#include <array>
#include <cmath>
#include <numbers>

#include "backend/cpu/entry.h"
#include "backend/cpu/matrix/multiplier.h"
#include "backend/cpu/vision/kernels.h"
#include "backend/cpu/weights.h"
#include "core/error.h"

namespace pergola::cpu {
namespace {

constexpr int chunk_patches = patch_granule;

struct Buffers {
  // Lays them out from `memory`. With null it only finds `bytes`.
  Buffers(const TowerWeights& weights, int max_tokens, std::byte* memory) {
    const TowerConfig& config = weights.config;
    const auto take = [&](size_t size) {
      std::byte* start = memory == nullptr ? nullptr : memory + bytes;
      bytes += round_up(size, allocation_alignment);
      return start;
    };
    const auto take_rows = [&](size_t rows, size_t stride) {
      return Rows{reinterpret_cast<float*>(take(rows * stride * sizeof(float))), stride};
    };
    for (Rows* rows : {&residual, &queries, &keys, &values}) {
      *rows = take_rows(static_cast<size_t>(max_tokens) * cell_patches, config.width);
    }
    positions = take_rows(size_t{position_side} * position_side, config.width);
    const size_t widest =
        round_up(std::max({patch_values, cell_patches * config.width, config.feed_forward_size, config.output_size}),
                 hadamard_width);
    operand = take_rows(chunk_patches, widest + row_multiple);
    products = take_rows(chunk_patches, widest + row_multiple);
    const size_t quantized_bytes = chunk_patches * max_operand_bytes(widest);
    if (std::byte* start = take(quantized_bytes)) quantized_operand = {start, quantized_bytes};
    for (const TowerPart& part : weights.parts) {
      matrices.push_back({take(footprint(part.inputs)), take(footprint({&part.output, 1}))});
    }
  }

  Rows residual, queries;
  Rows keys, values;  // Room for [head][patch][head_size].
  Rows positions, operand, products;
  std::span<std::byte> quantized_operand;
  std::vector<std::array<std::byte*, 2>> matrices;  // By part: the inputs, and the output.
  size_t bytes = 0;
};

class CpuTower final : public TowerDevice {
 public:
  CpuTower(ThreadPool& pool, std::span<std::byte> memory, const TowerWeights& weights, int max_tokens)
      : pool_(pool),
        weights_(weights),
        width_(weights.config.width),
        head_size_(weights.config.head_size()),
        space_(weights, max_tokens, memory.data()),
        multiplier_(pool, space_.quantized_operand) {
    if (memory.size() < space_.bytes) fail("the workspace is too small for the vision tower");
  }

  void load(size_t index) override {
    const TowerPart& part = weights_.parts[index];
    if (part.kind == TowerPart::Kind::embedding)
      std::ranges::copy(decode_matrix(part.positions), space_.positions.data);
    packed_.push_back({pack(part.inputs, space_.matrices[index][0]), pack({part.output}, space_.matrices[index][1])});
  }

  void begin(const Image& image) override {
    pixels_ = image.pixels.data();
    grid_ = PatchGrid::of(image.size);
    const int quarter = head_size_ / 4;
    turns_.clear();
    for (int position = 0; position < std::max(grid_.rows, grid_.columns); ++position) {
      for (int j = 0; j < quarter; ++j) {
        const double angle = position * std::pow(PatchGrid::rotary_base, -static_cast<double>(j) / quarter);
        turns_.push_back({static_cast<float>(std::cos(angle)), static_cast<float>(std::sin(angle))});
      }
    }
  }

  int enter(size_t index) override {
    index_ = index;
    return chunk_patches;
  }

  void select(int first, int count) override {
    first_ = first;
    count_ = count;
  }

  void embed() override {
    each_patch([&](int row, int patch) {
      for (int index = 0; index < patch_values; ++index) {
        space_.operand[row][index] = static_cast<float>(pixels_[grid_.pixel_offset(patch, index)]) / 127.5F - 1;
      }
      std::fill_n(space_.residual[patch], width_, 0.0F);
      for (int corner = 0; corner < 4; ++corner) {
        const auto [place, weight] = grid_.position_tap(patch, corner);
        add_scaled(weight, space_.positions[place], width_, space_.residual[patch]);
      }
    });
  }

  void project_inputs() override {
    const int side_by_side = part().row_patches();
    each_patch([&](int row, int patch) {
      layer_norm(space_.residual[patch], part().norm_weight.data(), part().norm_bias.data(), width_,
                 weights_.config.epsilon, space_.operand[row / side_by_side] + row % side_by_side * width_);
    });
    project(packed_[index_].inputs, part().inputs);
  }

  void keep_heads() override {
    const float query_scale = 1 / std::sqrt(static_cast<float>(head_size_));
    each_patch([&](int row, int patch) {
      for (int head = 0; head < weights_.config.head_count; ++head) {
        const float* query = space_.products[row] + head * head_size_;
        const size_t place = head_offset(head) + static_cast<size_t>(patch) * head_size_;
        turn(query, patch, query_scale, space_.queries[patch] + head * head_size_);
        turn(query + width_, patch, 1, space_.keys.data + place);
        std::copy_n(query + 2 * width_, head_size_, space_.values.data + place);
      }
    });
  }

  void attend() override {
    const int share_count = divide_up(count_, attention_task_queries);
    pool_.for_each(static_cast<size_t>(weights_.config.head_count) * share_count, [&](size_t index, int) {
      const int head = static_cast<int>(index) / share_count;
      const int row = static_cast<int>(index) % share_count * attention_task_queries;
      const int column = head * head_size_;
      attend_patches({space_.queries.from(first_ + row, column), std::min(attention_task_queries, count_ - row),
                      space_.keys.data + head_offset(head), space_.values.data + head_offset(head), grid_.count(),
                      head_size_, space_.operand.from(row, column)});
    });
  }

  void activate() override {
    const int width = part().output.inputs;
    for_each_row(pool_, row_count(), width, [&](size_t row) {
      const float* product = space_.products[row];
      if (part().kind != TowerPart::Kind::merger) {
        return tanh_gelu(product, round_up(width, row_multiple), space_.operand[row]);
      }
      std::transform(product, product + width, space_.operand[row],
                     [](float x) { return x * (1 + std::erf(x / std::numbers::sqrt2_v<float>)) / 2; });
    });
  }

  void add_output() override {
    project(packed_[index_].output, {&part().output, 1});
    each_patch([&](int row, int patch) { add_scaled(1, space_.products[row], width_, space_.residual[patch]); });
  }

  void emit_output(std::span<float> rows) override {
    project(packed_[index_].output, {&part().output, 1});
    const size_t width = part().output.outputs;
    for (int row = 0; row < row_count(); ++row) std::copy_n(space_.products[row], width, &rows[row * width]);
  }

  void wait() override {}
  void make_way() override {}
  bool pauses_within_parts() const override { return true; }

 private:
  struct PackedPart {
    PackedProjection inputs, output;
  };
  struct Turn {
    float cosine, sine;
  };

  const TowerPart& part() const { return weights_.parts[index_]; }
  int row_count() const { return count_ / part().row_patches(); }
  size_t head_offset(int head) const { return static_cast<size_t>(head) * grid_.count() * head_size_; }

  // The multiplier takes no biases: `project` adds them.
  PackedProjection pack(std::vector<Matrix> matrices, std::byte* memory) {
    for (Matrix& matrix : matrices) matrix.bias.clear();
    return {matrices, memory, pool_};
  }

  template <typename Body>
  void each_patch(const Body& body) {
    for_each_row(pool_, count_, width_,
                 [&](size_t row) { body(static_cast<int>(row), first_ + static_cast<int>(row)); });
  }

  void project(const PackedProjection& packed, std::span<const Matrix> sources) {
    std::vector<Product> products;
    for (size_t index = 0; index < sources.size(); ++index) {
      products.push_back({&packed.matrices[index], space_.operand.data, space_.operand.stride, row_count(), nullptr,
                          space_.products.from(0, packed.columns[index])});
    }
    multiplier_.multiply(products);
    for_each_row(pool_, row_count(), packed.columns.back(), [&](size_t row) {
      for (size_t index = 0; index < sources.size(); ++index) {
        const std::vector<float>& bias = sources[index].bias;
        float* sums = products[index].outputs[row];
        const size_t whole = bias.size() / row_multiple * row_multiple;
        add_scaled(1, bias.data(), static_cast<int>(whole), sums);
        for (size_t output = whole; output < bias.size(); ++output) sums[output] += bias[output];
      }
    });
  }

  void turn(const float* head, int patch, float scale, float* result) const {
    const int half = head_size_ / 2;
    const int quarter = head_size_ / 4;
    for (int first = 0; first < half; first += quarter) {
      const Turn* turns = &turns_[static_cast<size_t>(grid_.rotary_position(patch, first, quarter)) * quarter];
      for (int j = first; j < first + quarter; ++j) {
        const auto [cosine, sine] = turns[j - first];
        result[j] = (head[j] * cosine - head[j + half] * sine) * scale;
        result[j + half] = (head[j + half] * cosine + head[j] * sine) * scale;
      }
    }
  }

  ThreadPool& pool_;
  const TowerWeights& weights_;
  int width_;
  int head_size_;
  Buffers space_;
  Multiplier multiplier_;
  std::vector<PackedPart> packed_;

  const uint8_t* pixels_ = nullptr;
  PatchGrid grid_;
  std::vector<Turn> turns_;  // [position][frequency]
  size_t index_ = 0;
  int first_ = 0;
  int count_ = 0;
};

}  // namespace

size_t tower_bytes(const TowerWeights& weights, int max_tokens) { return Buffers(weights, max_tokens, nullptr).bytes; }

std::unique_ptr<TowerDevice> make_tower(ThreadPool& pool, std::span<std::byte> memory, const TowerWeights& weights,
                                        int max_tokens) {
  return std::make_unique<CpuTower>(pool, memory, weights, max_tokens);
}

}  // namespace pergola::cpu

#include "backend/cpu/mixture.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

namespace pergola::cpu {
namespace {

// Longer prompts go in batches, which bounds the scratch memory.
constexpr size_t max_batch_rows = 512;

size_t max_visits(const ModelConfig& config, size_t rows) {
  return config.experts.count == 0 ? 0 : std::min(rows, max_batch_rows) * (config.experts.chosen + 1);
}

size_t inner_stride(const ExpertConfig& config) {
  return round_up(std::max(config.width, config.shared_width), hadamard_width);
}
size_t outer_stride(const ModelConfig& config) { return round_up(config.hidden_size, hadamard_width); }

}  // namespace

size_t Mixture::scratch_floats(const ModelConfig& config, size_t rows) {
  return max_visits(config, rows) * (2 * inner_stride(config.experts) + outer_stride(config));
}

size_t Mixture::operand_bytes(const ModelConfig& config, size_t rows) {
  return max_visits(config, rows) *
         std::max(2 * max_operand_bytes(config.hidden_size), max_operand_bytes(inner_stride(config.experts)));
}

Mixture::Mixture(const ModelConfig& config, size_t rows, ThreadPool& pool, Multiplier& multiplier, float* scratch)
    : config_(config.experts),
      hidden_size_(config.hidden_size),
      pool_(pool),
      multiplier_(multiplier),
      gates_{scratch, inner_stride(config_)},
      ups_(gates_.from(max_visits(config, rows))),
      outputs_{ups_[max_visits(config, rows)], outer_stride(config)},
      visits_(max_visits(config, rows)),
      rows_(visits_.size()),
      starts_(config_.count + 2) {}

void Mixture::route(float* logits, float shared_gate, Visit* visits) const {
  float peak = 0;
  float total = 0;
  for (int rank = 0; rank < config_.chosen; ++rank) {
    float* best = std::max_element(logits, logits + config_.count);
    if (rank == 0) peak = *best;
    visits[rank] = {static_cast<int>(best - logits), std::exp(*best - peak), 0};
    total += visits[rank].weight;
    *best = -std::numeric_limits<float>::infinity();
  }
  for (int rank = 0; rank < config_.chosen; ++rank) visits[rank].weight /= total;
  visits[config_.chosen] = {config_.count, 1 / (1 + std::exp(-shared_gate)), 0};
}

void Mixture::sort_visits(int row_count) {
  const int count = row_count * (config_.chosen + 1);
  std::ranges::fill(starts_, 0);
  for (int index = 0; index < count; ++index) ++starts_[visits_[index].expert];
  std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
  for (int index = count - 1; index >= 0; --index) {
    Visit& visit = visits_[index];
    visit.place = --starts_[visit.expert];
    rows_[visit.place] = index / (config_.chosen + 1);
  }
}

void Mixture::mix_batch(const PackedExperts& experts, int row_count, Rows inputs, Rows routing, Rows residual,
                        const Watcher& watcher) {
  const size_t row_visits = config_.chosen + 1;
  for_each_row(pool_, row_count, config_.count * row_visits, [&](size_t row) {
    route(routing[row], routing[row][experts.routing.columns[1]], &visits_[row * row_visits]);
  });
  sort_visits(row_count);

  products_.clear();
  for (int expert = 0; expert <= config_.count; ++expert) {
    const int start = starts_[expert];
    const int count = starts_[expert + 1] - start;
    if (count == 0) continue;
    products_.push_back(
        {&experts.gates[expert], inputs.data, inputs.stride, count, &rows_[start], gates_.from(start), {}});
    products_.push_back({&experts.ups[expert], inputs.data, inputs.stride, count, &rows_[start], ups_.from(start), {}});
  }
  multiplier_.multiply(products_);

  for_each_row(pool_, row_count * row_visits, config_.width, [&](size_t place) {
    const int width = experts.gates[static_cast<int>(place) < starts_[config_.count] ? 0 : config_.count].outputs;
    activate_row(gates_[place], ups_[place], round_up(width, row_multiple), gates_[place]);
  });

  products_.clear();
  for (int expert = 0; expert <= config_.count; ++expert) {
    const int start = starts_[expert];
    const int count = starts_[expert + 1] - start;
    if (count == 0) continue;
    if (watcher) watcher(expert, gates_[start], gates_.stride, count);
    products_.push_back(
        {&experts.downs[expert], gates_[start], gates_.stride, count, nullptr, outputs_.from(start), {}});
  }
  multiplier_.multiply(products_);

  for_each_row(pool_, row_count, hidden_size_ * row_visits, [&](size_t row) {
    for (const Visit& visit : std::span(visits_).subspan(row * row_visits, row_visits)) {
      add_scaled(visit.weight, outputs_[visit.place], hidden_size_, residual[row]);
    }
  });
}

void Mixture::mix(const PackedExperts& experts, int row_count, Rows inputs, Rows routing, Rows residual,
                  const Watcher& watcher) {
  for (int first = 0; first < row_count; first += max_batch_rows) {
    mix_batch(experts, std::min<int>(max_batch_rows, row_count - first), inputs.from(first), routing.from(first),
              residual.from(first), watcher);
  }
}

}  // namespace pergola::cpu

#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "backend/cpu/matrix/multiplier.h"
#include "backend/cpu/rows.h"
#include "backend/cpu/weights.h"
#include "backend/watcher.h"

namespace pergola::cpu {

// Routes rows to their experts, and multiplies each expert by all of its rows at once. A *visit* is one row at one
// expert, the shared one included.
class Mixture {
 public:
  static size_t scratch_floats(const ModelConfig& config, size_t rows);
  // What the multiplier needs for this.
  static size_t operand_bytes(const ModelConfig& config, size_t rows);

  Mixture(const ModelConfig& config, size_t rows, ThreadPool& pool, Multiplier& multiplier, float* scratch);

  // `routing` holds the products of experts.router(), and is overwritten.
  void mix(const PackedExperts& experts, int row_count, Rows inputs, Rows routing, Rows residual,
           const Watcher& watcher);

 private:
  struct Visit {
    int expert;
    float weight;
    int place;  // Among the visits in the order of their experts.
  };

  void route(float* logits, float shared_gate, Visit* visits) const;
  void sort_visits(int row_count);
  void mix_batch(const PackedExperts& experts, int row_count, Rows inputs, Rows routing, Rows residual,
                 const Watcher& watcher);

  ExpertConfig config_;
  int hidden_size_;
  ThreadPool& pool_;
  Multiplier& multiplier_;
  Rows gates_, ups_, outputs_;  // By place.
  std::vector<Visit> visits_;   // By row, then by rank.
  std::vector<int32_t> rows_;   // By place.
  std::vector<int> starts_;     // Each expert's first place, and then the end.
  std::vector<Product> products_;
};

}  // namespace pergola::cpu

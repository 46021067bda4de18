#pragma once

#include <functional>
#include <vector>

#include "convert/block_runner.h"
#include "convert/blocks.h"
#include "convert/quantizer.h"

namespace pergola::convert {

// Gathers what one block's matrices need to know, from the first `row_count` rows of streams. The block after the last
// is the head, which has inputs alone.
//
// `source` streams are the unquantized model's and `working` ones those of the model as far as it is quantized. Where
// no working stream is given, there is no drift.
class BlockCalibrator {
 public:
  BlockCalibrator(Arithmetic& arithmetic, const Checkpoint& model, int block, size_t row_count);

  // From the streams before the block.
  void read_inputs(const Grid& source, const Grid* working);
  // Takes `source` through the source's block. Without drift to learn, the inner moments can be had on the way.
  void advance_source(BlockRunner& runner, Grid& source, bool read_inner);
  // From the working stream before the block and the source's after it. `runner` has the input matrices quantized.
  void read_inner(BlockRunner& runner, const Grid& working, const Grid& source);

  MatrixJob job(const Group& group, const BlockMatrix& matrix, int half_bits) const;
  const Moments& input_moments() const { return inputs_; }

 private:
  bool has_experts() const { return inner_widths_.size() > 1; }
  void start_inner(Moments::Drift drift);
  // Runs one row, and adds its inner activations to the moments. `wanted` is empty, or the source's result.
  std::span<const float> add_inner(BlockRunner& runner, std::span<const float> residuals, std::span<const float> wanted,
                                   const cpu::Watcher& also);
  Grid normed(std::span<const float> residuals) const;

  Arithmetic& arithmetic_;
  const Checkpoint& model_;
  int block_;
  size_t row_count_;
  size_t hidden_;
  std::vector<float> norm_;
  Moments inputs_;
  // These three by expert.
  std::vector<int> inner_widths_;
  std::vector<Moments> inner_;
  std::vector<std::vector<float>> inner_energy_;
};

}  // namespace pergola::convert

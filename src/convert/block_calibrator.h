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
  void read_inputs(const Stream& source, const Stream* working);
  // Takes `source` through the source's block. Without drift to learn, the inner moments can be had on the way.
  void advance_source(BlockRunner& runner, Stream& source, bool read_inner);
  // From the working stream before the block and the source's after it. `runner` has the input matrices quantized,
  // so their moments are let go.
  void read_inner(BlockRunner& runner, const Stream& working, const Stream& source);

  std::vector<MatrixJob> jobs(const Group& group, int half_bits) const;
  const Moments& input_moments() const { return inputs_; }

 private:
  bool has_experts() const { return inner_widths_.size() > 1; }
  ConstView inner_view(int expert, const float* rows, size_t stride, size_t count) const {
    return {rows, count, static_cast<size_t>(inner_widths_[expert]), stride};
  }
  void start_inner(Moments::Drift drift);
  // Runs one row, and adds its inner activations to the moments. `wanted` is empty, or the source's result.
  ConstView add_inner(BlockRunner& runner, ConstView residuals, ConstView wanted, const Watcher& also);
  // A column of 1 / RMS.
  Grid inverse_sizes(ConstView residuals) const;
  Grid normed(ConstView residuals) const;

  Arithmetic& arithmetic_;
  const Checkpoint& model_;
  int block_;
  size_t row_count_;
  int hidden_;
  Grid norm_;
  Moments inputs_;
  // These three by expert.
  std::vector<int> inner_widths_;
  std::vector<Moments> inner_;
  std::vector<Sums> inner_energy_;
};

}  // namespace pergola::convert

#include <algorithm>

#include "convert/block_calibrator.h"
#include "convert/output.h"
#include "convert/passes.h"
#include "convert/patched_checkpoint.h"
#include "formats/tensor_list.h"

// The source and the quantized model run side by side, so that each block can make up for the errors before it.
namespace pergola::convert {
namespace {

size_t weight_count(const Matrix& matrix) { return padded(matrix.outputs) * padded(matrix.inputs); }

class Pass {
 public:
  Pass(const Conversion& conversion, std::span<const int> rates)
      : conversion_(conversion), model_(conversion.source.model()), rates_(rates), fixed_(conversion.options.fixed) {
    if (conversion.source.has_mtp() && fixed_.mtp != unquantized_rate) {
      visit_mtp_tensors(model_.config(), [&](const TensorSpec& spec) {
        if (spec.role == TensorRole::projection) draft_jobs_.push_back({model_.matrix(spec.name()), fixed_.mtp});
      });
    }
    for (const Matrix& matrix : conversion.source.vision_matrices()) {
      if (fixed_.vision != unquantized_rate) vision_jobs_.push_back({matrix, fixed_.vision});
    }
    for (const Group& group : conversion.groups) total_ += group.weight_count;
    total_ += head_weights() + weights_of(draft_jobs_) + weights_of(vision_jobs_);
  }

  QuantizedModel run() {
    const WorkFolder& work = conversion_.work;
    const int head = block_count(model_.config());
    QuantizedModel result;
    for (int index = 0; index <= head + 2; ++index) result.parts.push_back(work.part(index));

    PassState state = work.load_state("quantizing");
    if (state.streams.empty()) {
      state.streams.assign(2, embed(model_, conversion_.calibration.tokens, conversion_.calibration.row_length));
    }
    for (const Group& group : conversion_.groups) done_ += group.block < state.next_block ? group.weight_count : 0;
    advance(0);
    Grid& source = state.streams[0];
    Grid& working = state.streams[1];
    conversion_.walk_blocks("quantizing", state, [&](int block) { quantize_block(block, source, working); });

    std::vector<double> divergence = work.load_list<double>("divergence");
    if (divergence.empty()) {
      divergence = quantize_head(head, source, working);
      work.save_list("divergence", divergence);
    } else {
      advance(head_weights());
    }
    result.divergence = divergence.front();
    quantize_uncalibrated(draft_jobs_, head + 1);
    quantize_uncalibrated(vision_jobs_, head + 2);
    return result;
  }

 private:
  static size_t weights_of(std::span<const MatrixJob> jobs) {
    size_t count = 0;
    for (const MatrixJob& job : jobs) count += weight_count(job.source);
    return count;
  }
  size_t head_weights() const { return fixed_.head == unquantized_rate ? 0 : weight_count(model_.matrix("lm_head")); }

  void advance(size_t weights) { conversion_.options.progress("Quantizing", done_ += weights, total_); }

  BlockRunner load(const Checkpoint& checkpoint, int block) const {
    return {checkpoint, block, conversion_.calibration.row_length, conversion_.options.thread_count};
  }

  void add(PatchedCheckpoint& quantized, const MatrixJob& job) {
    OwnedMatrix result = quantize(conversion_.arithmetic, job, [this](size_t weights) { advance(weights); });
    result.matrix.bias = job.source.bias;
    quantized.replace(std::move(result));
  }

  void save(const PatchedCheckpoint& quantized, int part) const {
    SafetensorsWriter writer;
    for (const auto& [name, patch] : quantized.patches()) add_quantized(writer, conversion_.source, patch.matrix);
    writer.write(conversion_.work.part(part), {{"format", "pt"}});
  }

  void quantize_block(int block, Grid& source, Grid& working) {
    BlockCalibrator calibrator(conversion_.arithmetic, model_, block, conversion_.calibration.row_count);
    PatchedCheckpoint quantized(model_);
    const auto add_groups = [&](bool ends_block) {
      for (size_t index = 0; index < rates_.size(); ++index) {
        const Group& group = conversion_.groups[index];
        if (group.block != block || group.ends_block != ends_block) continue;
        for (const BlockMatrix& matrix : group.matrices) add(quantized, calibrator.job(group, matrix, rates_[index]));
      }
    };
    calibrator.read_inputs(source, &working);
    {
      BlockRunner runner = load(model_, block);
      calibrator.advance_source(runner, source, false);
    }
    add_groups(false);
    {
      BlockRunner runner = load(quantized, block);
      calibrator.read_inner(runner, working, source);
    }
    add_groups(true);
    load(quantized, block).advance(working);
    save(quantized, block);
  }

  std::vector<double> quantize_head(int head, const Grid& source, const Grid& working) {
    const Calibration& calibration = conversion_.calibration;
    PatchedCheckpoint quantized(model_);
    if (fixed_.head != unquantized_rate) {
      BlockCalibrator calibrator(conversion_.arithmetic, model_, head, calibration.row_count);
      calibrator.read_inputs(source, &working);
      MatrixJob job{model_.matrix("lm_head"), fixed_.head, &calibrator.input_moments()};
      job.source.name = "lm_head";  // A tied one has the embedding's.
      add(quantized, job);
    }
    save(quantized, head);
    BlockRunner source_head = load(model_, head);
    BlockRunner quantized_head = load(quantized, head);
    return divergences(source_head, source, quantized_head, {&working, 1}, calibration.row_count,
                       model_.config().hidden_size, calibration.token_count);
  }

  void quantize_uncalibrated(std::span<const MatrixJob> jobs, int part) {
    if (std::filesystem::exists(conversion_.work.part(part))) {
      advance(weights_of(jobs));
      return;
    }
    PatchedCheckpoint quantized(model_);
    for (const MatrixJob& job : jobs) add(quantized, job);
    save(quantized, part);
  }

  const Conversion& conversion_;
  const Checkpoint& model_;
  std::span<const int> rates_;
  FixedRates fixed_;
  std::vector<MatrixJob> draft_jobs_, vision_jobs_;
  size_t done_ = 0;
  size_t total_ = 0;
};

}  // namespace

QuantizedModel quantize_model(const Conversion& conversion, std::span<const int> rates) {
  return Pass(conversion, rates).run();
}

}  // namespace pergola::convert

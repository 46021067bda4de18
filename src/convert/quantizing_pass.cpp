#include <algorithm>
#include <mutex>
#include <optional>

#include "convert/block_calibrator.h"
#include "convert/output.h"
#include "convert/passes.h"
#include "convert/patched_checkpoint.h"
#include "formats/tensor_list.h"

// The source and the quantized model run side by side, so that each block can make up for the errors before it.
// The streams are never saved: running the finished blocks again costs less than writing them out now and then.
namespace pergola::convert {
namespace {

size_t weight_count(const Matrix& matrix) { return padded(matrix.outputs) * padded(matrix.inputs); }

class Pass {
 public:
  Pass(const Conversion& conversion, std::span<const int> rates)
      : conversion_(conversion),
        arithmetic_(conversion.device.arithmetic()),
        model_(conversion.source.model()),
        rates_(rates),
        fixed_(conversion.options.fixed) {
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

    std::vector<double> divergence = work.load_list<double>("divergence");
    if (divergence.empty()) {
      divergence = quantize_trunk(head);
      work.save_list("divergence", divergence);
      advance(0);
    } else {
      advance(total_ - weights_of(draft_jobs_) - weights_of(vision_jobs_));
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

  void advance(size_t weights) {
    const std::lock_guard lock(progress_mutex_);
    conversion_.options.progress("Quantizing", done_ += weights, total_);
  }

  BlockRunner load(const Checkpoint& checkpoint, int block) const {
    return {conversion_.device, checkpoint, block, conversion_.calibration.row_length};
  }

  void add(PatchedCheckpoint& quantized, std::span<const MatrixJob> jobs) {
    quantized.replace(for_each_job(arithmetic_, jobs, [this](Arithmetic& arithmetic, const MatrixJob& job) {
      return quantize(arithmetic, job, [this](size_t weights) { advance(weights); });
    }));
  }

  void save(const PatchedCheckpoint& quantized, int part) const {
    SafetensorsWriter writer;
    for (const auto& [name, patch] : quantized.patches()) add_quantized(writer, conversion_.source, patch.matrix);
    writer.write(conversion_.work.part(part), {{"format", "pt"}});
  }

  // Returns the divergence.
  std::vector<double> quantize_trunk(int head) {
    const Calibration& calibration = conversion_.calibration;
    const size_t stream_bytes = calibration.tokens.size() * model_.config().hidden_size * sizeof(float);
    Stream source(arithmetic_, conversion_.device.home_for(2 * stream_bytes, model_.config()), model_,
                  calibration.tokens, calibration.row_length);
    Stream working = source.copy();
    int finished = 0;
    while (finished < head && std::filesystem::exists(conversion_.work.part(finished))) ++finished;
    for (int block = 0; block < finished; ++block) {
      repeat_block(block, source, working);
      conversion_.options.progress("Catching up", block + 1, finished);
    }
    advance(0);
    for (int block = finished; block < head; ++block) quantize_block(block, source, working);
    advance(0);
    return quantize_head(head, source, working);
  }

  void repeat_block(int block, Stream& source, Stream& working) {
    const SafetensorsFile part(conversion_.work.part(block));
    PatchedCheckpoint quantized(model_);
    for (size_t index = 0; index < rates_.size(); ++index) {
      const Group& group = conversion_.groups[index];
      if (group.block != block) continue;
      for (const BlockMatrix& matrix : group.matrices) {
        quantized.replace(
            read_quantized(part, conversion_.source, quantized_shape(model_.matrix(matrix.name), rates_[index])));
      }
      done_ += group.weight_count;
    }
    load(model_, block).advance(source);
    load(quantized, block).advance(working);
  }

  void quantize_block(int block, Stream& source, Stream& working) {
    PatchedCheckpoint quantized(model_);
    std::optional<BlockCalibrator> calibrator(std::in_place, arithmetic_, model_, block,
                                              conversion_.calibration.row_count);
    const auto add_groups = [&](bool ends_block) {
      for (size_t index = 0; index < rates_.size(); ++index) {
        const Group& group = conversion_.groups[index];
        if (group.block == block && group.ends_block == ends_block)
          add(quantized, calibrator->jobs(group, rates_[index]));
      }
    };
    calibrator->read_inputs(source, &working);
    {
      BlockRunner runner = load(model_, block);
      calibrator->advance_source(runner, source, false);
    }
    add_groups(false);
    {
      BlockRunner runner = load(quantized, block);
      calibrator->read_inner(runner, working, source);
    }
    add_groups(true);
    calibrator.reset();
    load(quantized, block).advance(working);
    save(quantized, block);
  }

  std::vector<double> quantize_head(int head, const Stream& source, const Stream& working) {
    const Calibration& calibration = conversion_.calibration;
    PatchedCheckpoint quantized(model_);
    if (fixed_.head != unquantized_rate) {
      BlockCalibrator calibrator(arithmetic_, model_, head, calibration.row_count);
      calibrator.read_inputs(source, &working);
      MatrixJob job{model_.matrix("lm_head"), fixed_.head, &calibrator.input_moments()};
      job.source.name = "lm_head";  // A tied one has the embedding's.
      add(quantized, {&job, 1});
    }
    save(quantized, head);
    BlockRunner source_head = load(model_, head);
    BlockRunner quantized_head = load(quantized, head);
    return divergences(arithmetic_, source_head, source, quantized_head, {&working, 1}, calibration.row_count,
                       calibration.token_count);
  }

  void quantize_uncalibrated(std::span<const MatrixJob> jobs, int part) {
    if (std::filesystem::exists(conversion_.work.part(part))) {
      advance(weights_of(jobs));
      return;
    }
    PatchedCheckpoint quantized(model_);
    add(quantized, jobs);
    save(quantized, part);
  }

  const Conversion& conversion_;
  Arithmetic& arithmetic_;
  const Checkpoint& model_;
  std::span<const int> rates_;
  FixedRates fixed_;
  std::vector<MatrixJob> draft_jobs_, vision_jobs_;
  std::mutex progress_mutex_;
  size_t done_ = 0;
  size_t total_ = 0;
};

}  // namespace

QuantizedModel quantize_model(const Conversion& conversion, std::span<const int> rates) {
  return Pass(conversion, rates).run();
}

}  // namespace pergola::convert

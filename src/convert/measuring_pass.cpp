#include <algorithm>
#include <cmath>

#include "convert/block_calibrator.h"
#include "convert/passes.h"
#include "convert/patched_checkpoint.h"

// Each group is disturbed in a stream of its own, which then goes through the rest of the source beside the others.
namespace pergola::convert {
namespace {

// The streams: rows to estimate Hessians from, the undisturbed probe, and then one for each group.
constexpr size_t sample_stream = 0;
constexpr size_t probe_stream = 1;
constexpr size_t first_group_stream = 2;

constexpr int longest_probe = 256;
constexpr size_t probe_memory = size_t{4} << 30;

// The starts of the last calibration rows, which the Hessians do not see.
Grid make_probe(const Conversion& conversion) {
  const Calibration& calibration = conversion.calibration;
  const Checkpoint& model = conversion.source.model();
  const int length = std::min(calibration.row_length, longest_probe);
  const size_t affordable = probe_memory / (conversion.groups.size() * model.config().hidden_size * sizeof(float));
  const size_t wanted = calibration.row_count * calibration.row_length / 12;
  const size_t rows =
      std::clamp<size_t>(std::min(wanted, affordable) / length, 1, divide_up<size_t>(calibration.row_count, 2));
  std::vector<Token> tokens;
  for (size_t row = calibration.row_count - rows; row < calibration.row_count; ++row) {
    const Token* start = &calibration.tokens[row * calibration.row_length];
    tokens.insert(tokens.end(), start, start + length);
  }
  return embed(model, tokens, length);
}

}  // namespace

std::vector<double> measure_costs(const Conversion& conversion, double bits) {
  const auto& [options, source, work, arithmetic, calibration, groups] = conversion;
  if (std::vector<double> costs = work.load_list<double>("costs"); !costs.empty()) return costs;
  const Checkpoint& model = source.model();
  const int head = block_count(model.config());
  const size_t sample_rows = divide_up<size_t>(calibration.row_count, 4);
  // Errors must stand out from the back end's own, and be small enough for their costs to add.
  const int rate = std::clamp(static_cast<int>(2 * bits), 6, 8);

  PassState state = work.load_state("measuring");
  std::vector<Grid>& streams = state.streams;
  if (streams.empty()) {
    const auto sample = std::span(calibration.tokens).first(sample_rows * calibration.row_length);
    streams = {embed(model, sample, calibration.row_length), make_probe(conversion)};
  }
  // Progress counts the tokens that pass a block.
  const auto tokens_before = [&](int end) {
    size_t values = end * (streams[sample_stream].values.size() + streams[probe_stream].values.size());
    for (const Group& group : groups) values += std::max(end - group.block, 0) * streams[probe_stream].values.size();
    return values / model.config().hidden_size;
  };
  const auto report = [&](int end) { options.progress("Measuring", tokens_before(end), tokens_before(head + 1)); };
  const auto load = [&](const Checkpoint& checkpoint, int block) {
    return BlockRunner(checkpoint, block, calibration.row_length, options.thread_count);
  };

  conversion.walk_blocks("measuring", state, [&](int block) {
    report(block);
    BlockRunner runner = load(model, block);
    BlockCalibrator calibrator(arithmetic, model, block, sample_rows);
    calibrator.read_inputs(streams[sample_stream], nullptr);
    calibrator.advance_source(runner, streams[sample_stream], true);
    for (Grid& stream : std::span(streams).subspan(first_group_stream)) runner.advance(stream);
    for (const Group& group : groups) {
      if (group.block != block) continue;
      PatchedCheckpoint disturbed(model);
      for (const BlockMatrix& matrix : group.matrices) {
        disturbed.replace(imitate_quantization(arithmetic, calibrator.job(group, matrix, rate)));
      }
      load(disturbed, block).advance(streams.emplace_back(Grid(streams[probe_stream])));
    }
    runner.advance(streams[probe_stream]);
  });

  BlockRunner runner = load(model, head);
  std::vector<double> costs =
      divergences(runner, streams[probe_stream], runner, std::span(streams).subspan(first_group_stream), 0,
                  model.config().hidden_size, calibration.token_count);
  work.save_list("costs", costs);
  std::filesystem::remove(work.path() / "measuring");
  report(head + 1);
  return costs;
}

}  // namespace pergola::convert

#include <algorithm>
#include <chrono>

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
Stream make_probe(const Conversion& conversion, Home home) {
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
  return {conversion.device.arithmetic(), home, model, tokens, static_cast<size_t>(length)};
}

// Saves the state now and then: the more rarely, the longer that takes.
class Checkpoints {
 public:
  explicit Checkpoints(const Conversion& conversion) : conversion_(conversion) {}

  void offer(const PassState& state) {
    double bytes = 0;
    for (const Stream& stream : state.streams) bytes += static_cast<double>(stream.shape().byte_count());
    const std::chrono::duration<double> elapsed = Clock::now() - saved_;
    if (elapsed.count() < conversion_.options.checkpoint_seconds * std::max(bytes / 0x1p31, 1.0)) return;
    conversion_.work.save_state("measuring", state);
    saved_ = Clock::now();
  }

 private:
  using Clock = std::chrono::steady_clock;

  const Conversion& conversion_;
  Clock::time_point saved_ = Clock::now();
};

}  // namespace

std::vector<double> measure_costs(const Conversion& conversion, double bits) {
  const auto& [options, source, work, device, calibration, groups] = conversion;
  if (std::vector<double> costs = work.load_list<double>("costs"); !costs.empty()) return costs;
  const Checkpoint& model = source.model();
  const int head = block_count(model.config());
  const size_t sample_rows = divide_up<size_t>(calibration.row_count, 4);
  // Errors must stand out from the back end's own, and be small enough for their costs to add.
  const int rate = std::clamp(static_cast<int>(2 * bits), 6, 8);

  Arithmetic& arithmetic = device.arithmetic();
  const auto sample = std::span(calibration.tokens).first(sample_rows * calibration.row_length);
  const Home home =
      device.home_for(sample.size() * model.config().hidden_size * sizeof(float) + probe_memory, model.config());
  PassState state = work.load_state("measuring", arithmetic, home);
  std::vector<Stream>& streams = state.streams;
  if (streams.empty()) {
    streams.emplace_back(arithmetic, home, model, sample, calibration.row_length);
    streams.push_back(make_probe(conversion, home));
  }
  // Progress counts the tokens that pass a block.
  const auto tokens_before = [&](int end) {
    const size_t probe_tokens = streams[probe_stream].shape().token_count();
    size_t count = end * (sample.size() + probe_tokens);
    for (const Group& group : groups) count += std::max(end - group.block, 0) * probe_tokens;
    return count;
  };
  const auto report = [&](int end) { options.progress("Measuring", tokens_before(end), tokens_before(head + 1)); };
  const auto load = [&](const Checkpoint& checkpoint, int block) {
    return BlockRunner(device, checkpoint, block, calibration.row_length);
  };

  Checkpoints checkpoints(conversion);
  while (state.next_block < head) {
    const int block = state.next_block++;
    report(block);
    BlockCalibrator calibrator(arithmetic, model, block, sample_rows);
    calibrator.read_inputs(streams[sample_stream], nullptr);
    const Stream probe = streams[probe_stream].copy();
    {
      BlockRunner runner = load(model, block);
      calibrator.advance_source(runner, streams[sample_stream], true);
      for (Stream& stream : std::span(streams).subspan(probe_stream)) runner.advance(stream);
    }
    for (const Group& group : groups) {
      if (group.block != block) continue;
      PatchedCheckpoint disturbed(model);
      disturbed.replace(for_each_job(arithmetic, calibrator.jobs(group, rate), imitate_quantization));
      load(disturbed, block).advance(streams.emplace_back(probe.copy()));
    }
    checkpoints.offer(state);
  }

  report(head);
  BlockRunner runner = load(model, head);
  std::vector<double> costs = divergences(arithmetic, runner, streams[probe_stream], runner,
                                          std::span(streams).subspan(first_group_stream), 0, calibration.token_count);
  work.save_list("costs", costs);
  std::filesystem::remove(work.path() / "measuring");
  report(head + 1);
  return costs;
}

}  // namespace pergola::convert

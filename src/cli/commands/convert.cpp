#include "convert/convert.h"

#include <spdlog/spdlog.h>

#include <cctype>
#include <memory>
#include <optional>

#include "cli/command.h"
#include "cli/options/model_options.h"
#include "cli/progress_bar.h"
#include "core/strings.h"
#include "formats/trellis.h"

namespace pergola {
namespace {

struct ConvertSettings {
  std::string model;
  std::optional<double> bits;
  std::optional<int> context;
  convert::ConvertOptions options;
};

Setter rate_into(int& target, bool has_half_rates) {
  return [=, &target](const std::string& text) {
    const double half_bits = 2 * parse_number(text, 2, 16);
    target = static_cast<int>(half_bits);
    const bool is_rate = is_trellis_rate(target, Codebook::mul1) && (has_half_rates || target % 2 == 0);
    if (target != half_bits || !(is_rate || target == convert::unquantized_rate)) {
      fail("\"{}\" is not {}a whole number up to 8, or 16", text, has_half_rates ? "2.5, 3.5, " : "");
    }
  };
}

// Known cards by name, or one of so much memory.
std::vector<DeviceChoice> parse_cards(const std::string& text) {
  const std::string_view value = trim(text);
  if (value.empty() || std::isdigit(static_cast<unsigned char>(value.front())) == 0) {
    std::vector<DeviceChoice> cards = parse_devices(text);
    for (const DeviceChoice& card : cards) {
      if (card.card.empty()) fail("\"{}\" is neither a size, such as 12G, nor cards, such as rtx3060,rtx3060", text);
    }
    return cards;
  }
  constexpr size_t kept_by_driver = size_t{512} << 20;
  const size_t bytes = parse_bytes(text);
  if (bytes <= kept_by_driver) fail("\"{}\" is too small for a card: give a size such as 12G", text);
  return {{.kind = DeviceKind::cuda, .cap_bytes = bytes - kept_by_driver, .card = "rtx3090"}};
}

int run_conversion(ConvertSettings& settings) {
  convert::ConvertOptions& options = settings.options;
  if (settings.model.empty() || options.output.empty()) fail("convert needs a model and an output folder");
  if (settings.bits && !options.fit.empty()) fail("--bits and --fit both set the rate: give one of them");
  if (settings.context && options.fit.empty()) fail("--ctx-size has a meaning only with --fit");
  options.bits = settings.bits.value_or(options.bits);
  options.fit_context = settings.context.value_or(options.fit_context);
  options.source = resolve_model(settings.model, terminal_hub_options());

  std::optional<ProgressBar> bar;
  std::string shown_phase;
  options.progress = [&](std::string_view phase, uint64_t done, uint64_t total) {
    if (phase != shown_phase) {
      shown_phase = phase;
      bar.emplace(ProgressBar::Unit::steps);
    }
    bar->show(phase, done, total);
  };
  options.notice = [](const std::string& sentence) { spdlog::info("{}", sentence); };
  const convert::ConvertResult result = convert::convert_model(options);
  bar.reset();
  fmt::print("{}: {:.2f} bits a weight, {}\nKL from the source: {:.5f}, on {} tokens that were not calibrated on\n",
             options.output.string(), result.bits, format_bytes(result.byte_count), result.divergence,
             result.held_out_tokens);
  return 0;
}

}  // namespace

Action declare_convert(Options& options) {
  const auto settings = std::make_shared<ConvertSettings>();
  convert::ConvertOptions& job = settings->options;
  options.add("MODEL", "MODEL", "A folder of unquantized weights, or owner/repo[:branch]", text_into(settings->model));
  options.add("OUTPUT", "OUTPUT", "The folder to make; the same command resumes", text_into(job.output));

  options.group("Bits a weight");
  options.add("--bits,-b", "X", "The layers' mean, from 2 to 8 (4)",
              [&bits = settings->bits](const std::string& text) { bits = parse_number(text, 2, 8); });
  options.add("--fit", "SIZE|CARDS", "The most that fits a card of this size, such as 12G, or known cards",
              [&job](const std::string& text) { job.fit = parse_cards(text); });
  options.add("--ctx-size,-c", "N", "The context that --fit leaves room for (32K)", integer_into(settings->context, 2));
  options.add("--head-bits", "X", "Of the output head; 16 leaves it unquantized (6)", rate_into(job.fixed.head, true));
  options.add("--mtp-bits", "X", "Of the MTP head (4)", rate_into(job.fixed.mtp, true));
  options.add("--vision-bits", "N", "Of the vision tower (6)", rate_into(job.fixed.vision, false));

  options.group("Calibration");
  options.add("--calibration", "FILE", "Your text, in place of what the model writes itself",
              [&job](const std::string& path) { job.calibration_text = read_text_file(path); });
  options.add("--calibration-rows", "N", "Rows of tokens (32 to 128, by the model's width)",
              integer_into(job.calibration_rows, 2, 4096));
  options.add("--calibration-length", "N", "Tokens in a row (1024)", integer_into(job.calibration_length, 16, 8192));

  options.group("Where it runs");
  options.add("--devices,--device,-dev", "LIST", "cpu, or cuda:0 with an optional cap: cuda:0=8G (the roomiest GPU)",
              [&job](const std::string& text) { job.devices = parse_any_devices(text); });
  options.add("--threads,-t", "N", "CPU threads; 0 is one for each core", integer_into(job.thread_count, 0, 1024));
  return [settings] { return run_conversion(*settings); };
}

}  // namespace pergola

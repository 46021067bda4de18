#include "convert/calibration.h"

#include <algorithm>
#include <deque>
#include <numeric>

#include "convert/openings.h"
#include "convert/patched_checkpoint.h"
#include "core/error.h"
#include "engine/plan.h"
#include "model/model.h"
#include "text/tokenizer.h"

namespace pergola::convert {
namespace {

constexpr size_t rows_per_held_out_row = 8;

// A Hessian needs many times more tokens than it is wide.
size_t default_row_count(const ModelConfig& config, int row_length) {
  const int widest = std::max({config.hidden_size, config.feed_forward_size,
                               config.attention.head_count * config.attention.head_size, 16 * config.experts.count});
  return divide_up(std::clamp(32 * widest, 1 << 15, 1 << 17), row_length);
}

// Takes rows from all over the text, and holds out the last of them.
void cut_text(std::span<const Token> text, Calibration& result) {
  constexpr size_t least_tokens = 512;
  if (text.size() < least_tokens) {
    fail("the calibration text has {} tokens, but needs {} at least", text.size(), least_tokens);
  }
  const size_t length = std::min<size_t>(result.row_length, text.size() / rows_per_held_out_row);
  const size_t available = text.size() / length;
  const size_t held_out = divide_up(std::min(result.row_count, available), rows_per_held_out_row);
  result.row_length = static_cast<int>(length);
  result.row_count = std::min(result.row_count, available - held_out);
  const size_t total = result.row_count + held_out;
  for (size_t row = 0; row < total; ++row) {
    const auto tokens = text.subspan(row * available / total * length, length);
    result.tokens.insert(result.tokens.end(), tokens.begin(), tokens.end());
  }
}

// Has the model write many rows side by side. A row is a run of documents, each of which is an opening and what the
// model makes of it, and it depends on its number alone.
class Writer {
 public:
  Writer(const Checkpoint& checkpoint, const TextAssets& assets, const Tokenizer& tokenizer, int row_length,
         int slot_count, const ConvertOptions& options, const Device& device)
      : openings_(calibration_openings(tokenizer, assets)),
        stop_tokens_(assets.stop_tokens),
        token_count_(tokenizer.size()),
        pools_{.page_count = slot_count * divide_up(row_length, page_tokens),
               .slot_count = slot_count,
               .prefill_rows = max_decode_rows,
               .context = row_length},
        placement_(place(checkpoint, options, device)),
        model_(trunk_of(checkpoint), {&placement_, 1}, pools_, token_count_),
        pages_(pools_.page_count) {
    std::iota(pages_.begin(), pages_.end(), 0);
  }

  // Appends `count` rows. Calls advance(tokens) after each step.
  void write(int count, std::vector<Token>& tokens, const std::function<void(size_t)>& advance) {
    static constexpr std::array<uint8_t, 1> last_row = {0};
    const int length = pools_.context;
    const size_t first_row = tokens.size() / length;
    const size_t slot_pages = pages_.size() / pools_.slot_count;
    tokens.resize(tokens.size() + static_cast<size_t>(count) * length);
    std::vector<Draft> drafts;
    std::vector<int32_t> cells;
    for (int slot = 0; slot < count; ++slot) {
      start_document(drafts.emplace_back(Draft{first_row + slot}));
      cells.push_back(pools_.slot_cell(slot));
      model_.slot_state(slot, cells.back()).clear();
    }
    for (int position = 0; position < length; ++position) {
      std::vector<Run> runs;
      std::vector<RowInput> inputs;
      std::vector<Draw> draws;
      for (int slot = 0; slot < count; ++slot) {
        Draft& draft = drafts[slot];
        inputs.push_back({tokens[draft.row * length + position] = draft.pending.front()});
        draft.pending.pop_front();
        runs.push_back({slot, slot, 1, position, std::span(pages_).subspan(slot * slot_pages, slot_pages),
                        std::span(last_row).first(position > 0 ? 1 : 0), cells[slot]});
        draws.push_back({.temperature = 1, .seed = draft.row, .position = position});
      }
      const std::vector<Row> rows(count, Row{-1, {position, position, position}});
      model_.run_trunk({StepKind::decode, runs, rows, cells}, inputs);
      const std::span<const Pick> picks = model_.sample(draws);
      for (int slot = 0; slot < count; ++slot) take(drafts[slot], picks[slot].token());
      advance(count);
    }
  }

 private:
  struct Draft {
    size_t row = 0;
    size_t document_count = 0;
    size_t tokens_left = 0;  // For the model to add to this document.
    std::deque<Token> pending;
  };

  Placement place(const Checkpoint& checkpoint, const ConvertOptions& options, const Device& device) const {
    const auto on = [&](const BackendOptions& backend) -> Placement {
      const LayerRange layers = {0, static_cast<int>(checkpoint.config().layers.size())};
      const ModelCost cost = measure_weights(trunk_of(checkpoint), backend.kind);
      return {backend, layers, stage_bytes(checkpoint.config(), cost, backend.kind, layers, pools_).total()};
    };
    if (Placement whole = on(device.backend()); whole.reserved_bytes <= device.capacity()) return whole;
    Placement placement = on({.thread_count = options.thread_count});
    if (const size_t free = probe_devices({.devices = {{}}}).front().memory_bytes; placement.reserved_bytes > free) {
      fail("the model needs {} of memory to write its own calibration, and {} is free: give it text with --calibration",
           format_bytes(placement.reserved_bytes), format_bytes(free));
    }
    if (device.backend().kind != DeviceKind::cpu) {
      options.notice(
          "the whole model does not fit the GPU, so it writes its calibration on the CPU, which is slow: "
          "--calibration FILE avoids that");
    }
    return placement;
  }

  void start_document(Draft& draft) const {
    auto draw = [&, index = uint64_t{0}](size_t bound) mutable {
      return random_bits(random_bits(draft.row, draft.document_count), index++) % bound;
    };
    // A few arbitrary tokens wake the inputs that ordinary text leaves still.
    if (draft.document_count > 0 && draw(8) == 0) {
      for (int index = 0; index < 32; ++index) draft.pending.push_back(static_cast<Token>(draw(token_count_)));
    }
    // Rows start with every opening in turn, in an order that mixes the kinds.
    constexpr size_t stride = 101;
    const auto& opening =
        openings_[draft.document_count == 0 ? draft.row * stride % openings_.size() : draw(openings_.size())];
    draft.pending.insert(draft.pending.end(), opening.begin(), opening.end());
    draft.tokens_left = pools_.context / 8 + draw(pools_.context / 2) + 1;
    ++draft.document_count;
  }

  void take(Draft& draft, Token token) const {
    if (!draft.pending.empty()) return;
    draft.pending.push_back(token);
    if (--draft.tokens_left == 0 || std::ranges::count(stop_tokens_, token) > 0) start_document(draft);
  }

  std::vector<std::vector<Token>> openings_;
  std::vector<Token> stop_tokens_;
  int token_count_;
  PoolShape pools_;
  Placement placement_;
  Model model_;
  std::vector<int32_t> pages_;
};

}  // namespace

Calibration make_calibration(const Checkpoint& model, const ConvertOptions& options, const Device& device,
                             const WorkFolder& work) {
  const TextAssets assets = model.read_text_assets();
  const Tokenizer tokenizer(assets.vocabulary);
  const int length = std::min(options.calibration_length, model.config().max_context);
  Calibration result{
      .row_length = length,
      .row_count = options.calibration_rows > 0 ? options.calibration_rows : default_row_count(model.config(), length),
      .token_count = tokenizer.size()};
  if (options.calibration_text) {
    cut_text(tokenizer.encode(*options.calibration_text), result);
    return result;
  }

  const size_t total_rows = result.row_count + divide_up(result.row_count, rows_per_held_out_row);
  result.tokens = work.load_list<Token>("calibration");
  size_t done = result.tokens.size();
  if (done == total_rows * length) return result;
  options.progress("Writing calibration", done, total_rows * length);
  const size_t wave_rows = divide_up(total_rows, divide_up<size_t>(total_rows, max_slots));
  Writer writer(model, assets, tokenizer, length, static_cast<int>(wave_rows), options, device);
  while (done < total_rows * length) {
    writer.write(static_cast<int>(std::min(wave_rows, total_rows - done / length)), result.tokens,
                 [&](size_t count) { options.progress("Writing calibration", done += count, total_rows * length); });
    work.save_list("calibration", result.tokens);
  }
  return result;
}

}  // namespace pergola::convert

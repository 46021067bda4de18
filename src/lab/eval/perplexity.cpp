#include "lab/eval/perplexity.h"

#include <fmt/format.h>

#include <cmath>
#include <nlohmann/json.hpp>

#include "core/thread_pool.h"
#include "formats/scalars.h"
#include "lab/eval/passages.h"
#include "lab/statistics.h"

namespace pergola::lab {
namespace {

// Neighbouring tokens are hard or easy together, so intervals come from the means of runs of them.
constexpr size_t block_tokens = 32;
// Far below any probability that matters, and within half precision.
constexpr float lowest_logit = -60000;

struct Distribution {
  explicit Distribution(std::span<const float> given)
      : logits(given), best(std::ranges::max_element(given) - given.begin()) {
    double sum = 0;
    for (const float logit : logits) sum += std::exp(logit - logits[best]);
    norm = logits[best] + std::log(sum);
  }
  double log_probability(size_t token) const { return logits[token] - norm; }

  std::span<const float> logits;
  size_t best;
  double norm;
};

double divergence(const Distribution& reference, const Distribution& ours) {
  double sum = 0;
  for (size_t token = 0; token < ours.logits.size(); ++token) {
    const double expected = reference.log_probability(token);
    const float probability = std::exp(static_cast<float>(expected));
    if (probability != 0) sum += probability * (expected - ours.log_probability(token));
  }
  return std::max(sum, 0.0);
}

struct Position {
  bool has_next = false;
  double loss = 0;
  double reference_loss = 0;
  double divergence = 0;
  bool agrees = false;
};

// Walks through the rows a few positions at a time, so that no more logits than those are ever in memory.
class Pass {
 public:
  Pass(Scorer& scorer, const TokenRows& rows, const SavedLogits* reference, bool keeps_logits)
      : scorer_(scorer),
        rows_(rows),
        reference_(reference),
        keeps_logits_(keeps_logits),
        size_(scorer.tokenizer().size()) {
    scorer_.start(rows_.front());
  }

  bool finished() const { return row_ + 1 == rows_.size() && offset_ == rows_.back().size(); }
  const std::vector<Position>& positions() const { return positions_; }

  // Gives the logits, less each position's greatest, which half precision then holds best where it matters.
  std::span<const uint16_t> advance() {
    if (offset_ == rows_[row_].size()) {
      scorer_.start(rows_[++row_]);
      offset_ = 0;
    }
    const std::span<const float> logits = scorer_.next_rows();
    const size_t width = scorer_.width();
    const size_t count = logits.size() / width;
    const size_t first = positions_.size();
    positions_.resize(first + count);
    kept_.resize(keeps_logits_ ? count * size_ : 0);
    pool_.for_each(count, [&](size_t index, int /*thread*/) {
      score(logits.subspan(index * width, size_), first + index, index);
    });
    offset_ += count;
    return kept_;
  }

 private:
  void score(std::span<const float> logits, size_t place, size_t index) {
    const std::vector<Token>& row = rows_[row_];
    const Distribution ours(logits);
    if (!std::isfinite(ours.norm)) fail("the model's logits at token {} are not numbers", place);
    Position& position = positions_[place];
    position.has_next = offset_ + index + 1 < row.size();
    const Token next = position.has_next ? row[offset_ + index + 1] : 0;
    position.loss = -ours.log_probability(next);
    for (size_t token = 0; keeps_logits_ && token < size_; ++token) {
      kept_[index * size_ + token] = narrow_f16(std::max(logits[token] - logits[ours.best], lowest_logit));
    }
    if (reference_ == nullptr) return;
    std::vector<float> saved(size_);
    reference_->read(place, saved);
    const Distribution theirs(saved);
    if (!std::isfinite(theirs.norm)) fail("the reference's logits at token {} are not numbers", place);
    position.reference_loss = -theirs.log_probability(next);
    position.divergence = divergence(theirs, ours);
    position.agrees = saved[ours.best] == saved[theirs.best];
  }

  Scorer& scorer_;
  const TokenRows& rows_;
  const SavedLogits* reference_;
  bool keeps_logits_;
  size_t size_;
  ThreadPool pool_;
  size_t row_ = 0;
  size_t offset_ = 0;
  std::vector<Position> positions_;
  std::vector<uint16_t> kept_;
};

std::vector<double> block_means(const std::vector<double>& values) {
  const size_t count = std::max<size_t>(values.size() / block_tokens, 1);
  std::vector<double> means;
  for (size_t block = 0; block < count; ++block) {
    means.push_back(
        mean({values.data() + values.size() * block / count, values.data() + values.size() * (block + 1) / count}));
  }
  return means;
}

template <typename Scale>
Json summary(std::string_view test, const std::vector<double>& values, const Scale& scale) {
  const double centre = mean(values);
  Json row{{"test", test}, {"value", scale(centre)}, {"n_tokens", values.size()}};
  if (const std::vector<double> blocks = block_means(values); blocks.size() > 1) {
    const Interval interval = mean_interval(blocks);
    const double reach = interval.high - interval.value;
    row.update({{"low", scale(std::max(centre - reach, 0.0))}, {"high", scale(centre + reach)}});
  }
  return row;
}

}  // namespace

void score_text(Scorer& scorer, const TextSettings& settings, Results& results) {
  auto reference = settings.reference.empty() ? nullptr : std::make_unique<SavedLogits>(settings.reference);
  if (reference && !reference->fits(scorer.tokenizer())) {
    constexpr std::string_view reason = "KL needs one vocabulary, and the reference has another";
    if (!settings.reference_is_optional) fail("{}", reason);
    results.add({{"test", "KL"}, {"outcome", "skipped"}, {"note", reason}});
    reference.reset();
  }
  const TokenRows rows = choose_rows(settings, reference.get(), scorer);
  if (reference) reference->check(rows);
  Pass pass(scorer, rows, reference.get(), !settings.save_logits.empty());
  if (!settings.save_logits.empty()) save_logits(settings.save_logits, rows, scorer, [&] { return pass.advance(); });
  while (!pass.finished()) pass.advance();

  std::vector<double> losses, reference_losses, divergences, agreements;
  for (const Position& position : pass.positions()) {
    divergences.push_back(position.divergence);
    agreements.push_back(position.agrees ? 1 : 0);
    if (!position.has_next) continue;
    losses.push_back(position.loss);
    reference_losses.push_back(position.reference_loss);
  }
  std::string note =
      fmt::format("{} tokens in {} {}", divergences.size(), rows.size(), rows.size() == 1 ? "row" : "rows");
  if (reference) note += fmt::format("; the reference has {:.4g}", std::exp(mean(reference_losses)));
  Json row = summary("perplexity", losses, [](double loss) { return std::exp(loss); });
  row.update(
      {{"note", note}, {"text_id", rows_digest(rows, scorer.tokenizer())}, {"block_losses", block_means(losses)}});
  results.add(row);
  if (!reference) return;

  row = summary("KL", divergences, [](double value) { return value; });
  row["note"] = fmt::format("median {:.3g}; 99th percentile {:.3g}; greatest {:.3g}", median(divergences),
                            quantile(divergences, 0.99), quantile(divergences, 1));
  results.add(row);
  row = summary("top-1 agreement", agreements, [](double share) { return 100 * std::min(share, 1.0); });
  row["unit"] = "%";
  results.add(row);
}

}  // namespace pergola::lab

#include "engine/transcript.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "backend/layout.h"
#include "core/error.h"
#include "engine/picture_encoder.h"

namespace pergola {
namespace {

// Held tokens are fed again in every step, as a chain that must leave room for one more.
constexpr int max_held_tokens = max_tree_rows - 2;

std::vector<Token> keyed_prompt(const Request& request, int capacity) {
  std::vector<Token> tokens;
  tokens.reserve(capacity);
  tokens = request.prompt;
  for (const PromptPicture& picture : request.pictures) {
    const uint64_t key = random_bits(picture.content_hash, picture.columns);
    for (int index = 0; index < picture.rows * picture.columns; ++index) {
      tokens[picture.position + index] = -1 - static_cast<Token>(random_bits(key, index) >> 33);
    }
  }
  return tokens;
}

}  // namespace

Transcript::Transcript(Request request, std::shared_ptr<Sink> sink, int context)
    : request_(std::move(request)),
      sink_(std::move(sink)),
      max_size_(request_.max_tokens < 0 ? context
                                        : std::min(request_.max_tokens, context - prompt_size()) + prompt_size()),
      tokens_(keyed_prompt(request_, max_size_)),
      sampler_(request_, tokens_),
      banned_(request_.sampler.banned_strings),
      released_(size()),
      low_water_(size()),
      constrained_(size()) {
  for (const PromptPicture& picture : request_.pictures) {
    pictures_.push_back({.source = &picture,
                         .end = picture.position + picture.rows * picture.columns,
                         .first_position = rotary_position(picture.position)[0]});
  }
}

int Transcript::firm_size() const {
  return std::max({released_ - sink_held_, size() - max_held_tokens, prompt_size()});
}

const Transcript::Picture* Transcript::picture_before(int index) const {
  for (const Picture& picture : std::views::reverse(pictures_)) {
    if (picture.source->position <= index) return &picture;
  }
  return nullptr;
}

bool Transcript::prepare_pictures(int first, int last, PictureEncoder& encoder) {
  for (Picture& picture : pictures_) {
    // The MTP layer may read the last tokens again.
    if (picture.end + 2 * max_tree_rows <= first) picture.encoding.reset();
    if (picture.end <= first || picture.source->position >= last) continue;
    if (!picture.encoding) picture.encoding = encoder.find(*picture.source);
    if (!picture.encoding->is_done()) {
      encoder.advance(picture.encoding);
      return false;
    }
    if (picture.encoding->error.empty()) continue;
    end(FinishReason::failed, picture.encoding->error);
    return false;
  }
  return true;
}

RowInput Transcript::input(int index) const {
  if (tokens_[index] >= 0) return {.token = tokens_[index]};
  const Picture& picture = *picture_before(index);
  const size_t width = picture.encoding->embeddings.size() / (picture.end - picture.source->position);
  return {.embedding = picture.encoding->embeddings.data() + width * (index - picture.source->position)};
}

std::array<int32_t, 3> Transcript::rotary_position(int index) const {
  const Picture* picture = picture_before(index);
  if (picture == nullptr) return {index, index, index};
  const PromptPicture& source = *picture->source;
  const int base = picture->first_position;
  if (index < picture->end) {
    const int cell = index - source.position;
    return {base, base + cell / source.columns, base + cell % source.columns};
  }
  const int position = base + std::max(source.rows, source.columns) + index - picture->end;
  return {position, position, position};
}

// The constraint catches up here, while the device is busy, and not as each token is picked.
void Transcript::update_constraint() {
  for (; request_.constraint && constrained_ < size(); ++constrained_) {
    if (!request_.constraint->accept(tokens_[constrained_])) fail("a forced token breaks the output's constraint");
  }
}

bool Transcript::enter(Token draft) {
  update_constraint();
  if (request_.constraint && !request_.constraint->accept(draft)) return false;
  sampler_.push(draft);
  return true;
}

void Transcript::leave() {
  sampler_.pop();
  if (request_.constraint) request_.constraint->roll_back(1);
}

Draw Transcript::draw(std::vector<Adjustment>& adjustments, std::span<uint32_t> mask) {
  update_constraint();
  Draw result = sampler_.draw(adjustments);
  if (request_.constraint && request_.constraint->fill_mask(mask)) result.mask = mask;
  return result;
}

Draw Transcript::draft_draw(std::vector<Adjustment>& adjustments) const {
  Draw result = sampler_.draw(adjustments);
  result.top_token_count = -1;
  result.xtc_threshold = 0;
  return result;
}

bool Transcript::is_stop(Token token) const {
  return std::ranges::find(request_.stop_tokens, token) != request_.stop_tokens.end();
}

BannedStrings::Finding Transcript::append(Token token) {
  tokens_.push_back(token);
  sampler_.push(token);
  if (banned_.empty()) return {.token = size() - prompt_size()};
  return banned_.push(is_stop(token) ? std::string_view() : request_.token_text(token));
}

void Transcript::truncate(int new_size) {
  while (size() > new_size) {
    tokens_.pop_back();
    sampler_.pop();
    if (!banned_.empty()) banned_.pop();
  }
  low_water_ = std::min(low_water_, new_size);
  if (constrained_ > new_size) request_.constraint->roll_back(std::exchange(constrained_, new_size) - new_size);
}

int Transcript::take_low_water() { return std::exchange(low_water_, max_size_); }

void Transcript::start_output() {
  if (std::exchange(output_started_, true)) return;
  if (size() == max_size_) end(FinishReason::length);
  forced_.assign(request_.forced_tokens.begin(), request_.forced_tokens.end());
  guard([&] { release_forced(); });
}

bool Transcript::take(const Pick& pick) {
  if (pick.token() < 0) {
    throw RequestError(banned_.empty() ? "logit_bias" : "banned_strings",
                       "the constraint, the bans and the biases together allow no token");
  }
  const BannedStrings::Finding finding = append(pick.token());
  const int suspect = std::max({prompt_size() + finding.token, released_, size() - max_held_tokens});
  if (finding.matched) {
    // A string too long to hold back whole is broken at its first token that the sink has not seen.
    const Token token = tokens_[suspect];
    truncate(suspect);
    withheld_.resize(suspect - released_);
    sampler_.ban(token);
    return false;
  }

  const int safe = size() == max_size_ || is_stop(pick.token()) ? size() : suspect;
  bool goes_on = true;
  if (withheld_.empty() && safe == size()) {
    goes_on = release(&pick);
  } else {
    withheld_.push_back(pick);
    while (goes_on && released_ < safe) {
      goes_on = release(&withheld_.front());
      withheld_.pop_front();
    }
  }
  if (goes_on) return true;
  withheld_.clear();
  release_forced();
  return false;
}

void Transcript::release_forced() {
  while (!forced_.empty() && !ended()) {
    append(forced_.front());
    forced_.pop_front();
    release(nullptr);
  }
}

// Gives the sink the first token that it has not seen. Unless that lets the output go on, drops all later tokens.
bool Transcript::release(const Pick* pick) {
  if (!std::exchange(has_first_token_, true)) {
    timings_.prompt_seconds = seconds_since(phase_start_);
    phase_start_ = Clock::now();
  }
  OutputToken output{.token = tokens_[released_], .is_stop = is_stop(tokens_[released_]), .forced = pick == nullptr};
  if (pick != nullptr && request_.top_token_count >= 0) {
    output.log_probability = pick->log_probability;
    output.top = std::span(pick->top).first(request_.top_token_count);
  }
  const Verdict verdict = sink_->on_token(output);
  const bool replaced = verdict.action == Verdict::Action::replace;
  unflushed_ = true;
  released_ += replaced ? 0 : 1;
  sink_held_ = std::max(verdict.held, 0);
  timings_.output_tokens = released_ - prompt_size();
  forced_.insert(forced_.end(), verdict.forced.begin(), verdict.forced.end());

  if (output.is_stop && !replaced) {
    end(FinishReason::stop_token);
  } else if (verdict.action == Verdict::Action::stop || (replaced && verdict.forced.empty())) {
    end(FinishReason::sink);
  } else if (released_ == max_size_) {
    end(FinishReason::length);
  } else if (verdict.forced.empty()) {
    return true;
  }
  truncate(released_);
  return false;
}

void Transcript::leave_queue() {
  timings_.queue_seconds = seconds_since(phase_start_);
  phase_start_ = Clock::now();
}

void Transcript::report(int processed) {
  const PromptProgress progress{prompt_size(), timings_.cached_tokens, processed, seconds_since(phase_start_)};
  guard([&] { sink_->on_progress(progress); });
}

void Transcript::flush() {
  if (!std::exchange(unflushed_, false) || ended()) return;
  timings_.output_seconds = seconds_since(phase_start_);
  guard([&] { sink_->on_flush(timings_); });
}

void Transcript::end(FinishReason reason, const std::string& error, const std::string& field) {
  if (ended()) return;
  const bool queued = timings_.queue_seconds == 0;
  (has_first_token_ ? timings_.output_seconds
   : queued         ? timings_.queue_seconds
                    : timings_.prompt_seconds) = seconds_since(phase_start_);
  outcome_ = {.reason = reason, .error = error, .field = field};
}

void Transcript::deliver_outcome() {
  const std::shared_ptr<Sink> sink = std::exchange(sink_, nullptr);
  if (!sink || !outcome_) return;
  outcome_->timings = timings_;
  guard([&, &outcome = *outcome_] { sink->on_finish(outcome); });
}

}  // namespace pergola

#include "engine/scheduler.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <utility>

namespace pergola {
namespace {

// While a long prompt is read, the other streams get a quarter of the time.
constexpr int chunk_time_per_decode_time = 3;
// Short prompts go first, but every so many chunks are the oldest prompt's.
constexpr int oldest_turn = 4;

}  // namespace

Scheduler::Scheduler(Model& model, const Plan& plan, const EngineOptions& options, int token_count,
                     std::unique_ptr<CacheFiles> files, std::function<void()> on_change)
    : model_(model),
      cache_(model, {plan.host_cache_bytes, plan.prefill_tokens_per_second}, std::move(files)),
      drafter_(model, plan, options, token_count),
      pictures_(model.tower()),
      reader_(model, cache_, drafter_, pictures_),
      decoder_(model, drafter_),
      on_change_(std::move(on_change)) {
  decoders_.reserve(plan.slot_count);
  totals_.slots.resize(plan.slot_count);
}

void Scheduler::add(std::unique_ptr<Sequence> sequence) {
  queue_.push_back(std::move(sequence));
  may_admit_ = true;
}

void Scheduler::cancel(RequestId request) {
  const auto has_id = [request](const auto& sequence) { return sequence->id == request; };
  if (const auto running = std::ranges::find_if(running_, has_id); running != running_.end()) {
    (*running)->text.end(FinishReason::cancelled);
  } else if (const auto queued = std::ranges::find_if(queue_, has_id); queued != queue_.end()) {
    const std::unique_ptr<Sequence> sequence = std::move(*queued);
    queue_.erase(queued);
    sequence->text.end(FinishReason::cancelled);
    if (sequence->lease.owner != 0) cache_.forget(sequence->lease.owner);
    conclude(*sequence);
    may_admit_ = true;
  }
}

void Scheduler::cancel_all() {
  while (!queue_.empty()) cancel(queue_.front()->id);
  for (const auto& sequence : running_) sequence->text.end(FinishReason::cancelled);
  retire();
}

void Scheduler::fail_all(const std::string& error) {
  for (auto& sequence : std::exchange(running_, {})) queue_.push_back(std::move(sequence));
  for (const auto& sequence : std::exchange(queue_, {})) {
    sequence->text.end(FinishReason::failed, error);
    conclude(*sequence);
  }
}

void Scheduler::conclude(Sequence& sequence) {
  const Timings& timings = sequence.text.timings();
  ++totals_.finished_requests;
  totals_.cached_tokens += timings.cached_tokens;
  totals_.prompt_tokens += timings.prompt_tokens;
  totals_.output_tokens += timings.output_tokens;
  totals_.drafted_tokens += timings.drafted_tokens;
  totals_.accepted_tokens += timings.accepted_tokens;
  totals_.prompt_seconds += timings.prompt_seconds;
  totals_.output_seconds += timings.output_seconds;
  on_change_();
  sequence.text.deliver_outcome();
}

void Scheduler::vacate(Sequence& sequence, bool keep) {
  if (keep) reader_.publish(sequence);
  cache_.release(sequence.lease);
  if (!keep) cache_.forget(sequence.lease.owner);
  sequence.slot = -1;
  quiet_ = false;
}

void Scheduler::retire() {
  const auto has_ended = [](const auto& sequence) { return sequence->text.ended(); };
  if (std::ranges::none_of(running_, has_ended)) return;
  std::vector<std::unique_ptr<Sequence>> ended;
  for (auto& sequence : running_) {
    if (has_ended(sequence)) ended.push_back(std::move(sequence));
  }
  std::erase(running_, nullptr);
  // Replies go out before the cache's work.
  for (const auto& sequence : ended) {
    // One that was cancelled while it was being read has computed no more than this.
    Timings& timings = sequence->text.timings();
    if (timings.output_tokens == 0) {
      timings.prompt_tokens = std::clamp(sequence->length - timings.cached_tokens, 0, timings.prompt_tokens);
    }
    conclude(*sequence);
  }
  for (const auto& sequence : ended) vacate(*sequence, sequence->lease.owner == 0);
  may_admit_ = true;
}

// Whether a running request is about to leave in the cache much of what this one would compute.
bool Scheduler::awaits_another(const Sequence& sequence) {
  if (sequence.lease.owner != 0) return false;
  const std::span<const Token> tokens = sequence.text.tokens();
  int promised = 0;
  for (const auto& other : running_) {
    if (other->lease.owner != 0 || !other->is_reading()) continue;
    const auto common = static_cast<int>(std::ranges::mismatch(tokens, other->text.tokens()).in1 - tokens.begin());
    for (const int position : other->snapshot_positions) {
      if (position <= common) promised = std::max(promised, position);
    }
    if (!cache_.needs_snapshots() && other->length < common) promised = std::max(promised, common);
  }
  return promised > max_decode_rows && promised - cache_.cached_length(tokens, 0) > max_decode_rows;
}

void Scheduler::admit() {
  if (!std::exchange(may_admit_, false)) return;
  for (auto next = queue_.begin(); next != queue_.end() && std::ssize(running_) < model_.pools().slot_count;) {
    if (awaits_another(**next)) {
      ++next;
      continue;
    }
    int slot = 0;
    while (std::ranges::any_of(running_, [slot](const auto& other) { return other->slot == slot; })) ++slot;
    // Each running request keeps a page to grow into, or this one would soon be suspended.
    if (!reader_.start(**next, slot, static_cast<int>(running_.size()))) return;
    const auto place = std::ranges::upper_bound(running_, (*next)->id, {}, [](const auto& other) { return other->id; });
    running_.insert(place, std::move(*next));
    next = queue_.erase(next);
    quiet_ = false;
  }
}

// Its state goes to the cache, from which it resumes when another request has finished.
void Scheduler::suspend_newest() {
  spdlog::info("request {} is paused: the running requests fill the cache", running_.back()->id);
  vacate(*running_.back(), true);
  queue_.push_front(std::move(running_.back()));
  running_.pop_back();
  ++totals_.suspensions;
}

void Scheduler::gather_decoders() {
  decoders_.clear();
  for (size_t index = 0; index < running_.size(); ++index) {
    Sequence& sequence = *running_[index];
    Transcript& text = sequence.text;
    if (sequence.is_reading()) continue;
    text.start_output();
    if (text.ended()) continue;
    if (sequence.length < text.prompt_size() && !text.prepare_pictures(sequence.length, text.prompt_size(), pictures_))
      continue;
    // The pool holds a whole context, so the oldest request always goes on.
    while (index < running_.size() && !cache_.grow(sequence.lease, reader_.capacity(sequence))) suspend_newest();
    if (index < running_.size()) decoders_.push_back(&sequence);
  }
}

Sequence* Scheduler::next_reader() {
  Sequence* chosen = nullptr;
  const auto remaining = [](const Sequence* sequence) { return sequence->read_end - sequence->length; };
  for (const auto& sequence : running_) {
    if (!sequence->is_reading()) continue;
    if (chunk_count_ % oldest_turn == oldest_turn - 1) return sequence.get();
    if (chosen == nullptr || remaining(sequence.get()) < remaining(chosen)) chosen = sequence.get();
  }
  return chosen;
}

// Alone, it does not wait for the chunk, so that the stages of a split model work on successive ones at once.
void Scheduler::read(Sequence& reader, bool others_wait) {
  for (const auto& sequence : running_) sequence->text.flush();
  const Clock::time_point start = Clock::now();
  may_admit_ |= reader_.read_chunk(reader) || !reader.is_reading();
  ++chunk_count_;
  quiet_ = false;
  round_is_due_ = true;
  if (!others_wait || reader.read_end - reader.length < model_.pools().prefill_rows) return;
  model_.wait();
  const Clock::time_point now = Clock::now();
  decode_until_ = now + (now - start) / chunk_time_per_decode_time;
}

void Scheduler::step() {
  retire();
  admit();
  gather_decoders();
  Sequence* reader = next_reader();
  if (reader != nullptr && (decoders_.empty() || (!round_is_due_ && Clock::now() >= decode_until_))) {
    read(*reader, !decoders_.empty());
  } else if (!decoders_.empty()) {
    decoder_.run_round(decoders_, std::exchange(quiet_, true));
    round_is_due_ = false;
    ++totals_.decode_steps;
  }
  retire();
}

void Scheduler::describe(EngineStatus& status) const {
  std::string failure = std::move(status.failure);
  status = totals_;
  status.failure = std::move(failure);
  status.running = static_cast<int>(running_.size());
  status.queued = static_cast<int>(queue_.size());
  status.cache = cache_.usage();
  status.encoded_pictures = pictures_.encoded_count();
  for (const auto& sequence : running_) {
    const Transcript& text = sequence->text;
    status.slots[sequence->slot] = {.request = sequence->id,
                                    .prompt_tokens = text.prompt_size(),
                                    .cached_tokens = text.timings().cached_tokens,
                                    .processed_tokens = std::min(sequence->length, text.prompt_size()),
                                    .output_tokens = text.timings().output_tokens};
  }
}

}  // namespace pergola

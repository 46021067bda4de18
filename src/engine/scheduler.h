#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "engine/cache/prefix_cache.h"
#include "engine/decoder.h"
#include "engine/draft/drafter.h"
#include "engine/picture_encoder.h"
#include "engine/prompt_reader.h"
#include "engine/sequence.h"

namespace pergola {

// Decides what the model does next: which requests run, and whether it reads a chunk of a prompt or decodes a round.
// One thread at a time.
class Scheduler {
 public:
  // `on_change` is called before a sink hears of its request's end, so that the status can be ahead of it.
  Scheduler(Model& model, const Plan& plan, const EngineOptions& options, int token_count,
            std::unique_ptr<CacheFiles> files, std::function<void()> on_change);

  void add(std::unique_ptr<Sequence> sequence);
  void cancel(RequestId request);
  void cancel_all();
  // Ends every request without touching a device.
  void fail_all(const std::string& error);

  bool is_idle() const { return running_.empty() && queue_.empty(); }
  void step();
  bool warm_up() { return pictures_.warm_up(); }
  bool tidy(bool write_files) { return cache_.tidy(write_files); }

  void describe(EngineStatus& status) const;

 private:
  void admit();
  bool awaits_another(const Sequence& sequence);
  void retire();
  void conclude(Sequence& sequence);
  void vacate(Sequence& sequence, bool keep);
  void suspend_newest();
  Sequence* next_reader();
  void read(Sequence& reader, bool others_wait);
  void gather_decoders();

  Model& model_;
  PrefixCache cache_;
  Drafter drafter_;
  PictureEncoder pictures_;
  PromptReader reader_;
  Decoder decoder_;
  std::function<void()> on_change_;

  std::deque<std::unique_ptr<Sequence>> queue_;
  std::vector<std::unique_ptr<Sequence>> running_;  // The oldest first.
  std::vector<Sequence*> decoders_;
  bool may_admit_ = false;  // Something has changed since the last try.
  bool quiet_ = false;      // Nothing has been queued since the last round.
  Clock::time_point decode_until_;
  bool round_is_due_ = false;
  int chunk_count_ = 0;
  EngineStatus totals_;
};

}  // namespace pergola

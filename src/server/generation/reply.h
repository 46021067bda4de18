#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "engine/request.h"

// What every protocol's reply is translated from: a Reply that grows, and the Updates that say how.
namespace pergola::server {

struct Block {
  enum class Kind : uint8_t { reasoning, content, call };

  Kind kind = Kind::content;
  std::string text;  // A call's arguments: a JSON object, once the call is whole.
  std::string name;  // These three for a call.
  int call = 0;      // Counts the choice's calls from 0.
  bool whole = false;
  std::string id;  // Random, and so unique across turns. Protocols put their own prefix before it.
};

struct SampledToken {
  Token token = 0;
  float log_probability = 0;
  std::vector<ScoredToken> top;
};

enum class Ending : uint8_t { end_of_turn, stop_string, tool_calls, length, loop };

struct Choice {
  int prompt = 0;  // Which of the request's prompts it continues.
  std::vector<Block> blocks;
  std::vector<SampledToken> tokens;  // Without the stop token.
  Timings timings;
  int reasoning_tokens = 0;
  std::optional<Ending> ending;
  std::string stop_string;

  std::string joined(Block::Kind kind) const;
  bool cut_off() const { return ending == Ending::length || ending == Ending::loop; }
};

struct Usage {
  int prompt_tokens = 0;  // The cached ones included.
  int cached_tokens = 0;
  int output_tokens = 0;  // Thinking included.
  int reasoning_tokens = 0;
};

struct Reply {
  std::string id = random_id();
  int64_t created = unix_time();
  std::string model;
  std::vector<int> prompt_sizes;
  std::vector<Choice> choices;

  Usage usage() const;

  static std::string random_id();
  static int64_t unix_time();
};

// One block is open at a time, and every block is closed before its choice ends.
struct Change {
  enum class Kind : uint8_t { open, extend, close };

  Kind kind = Kind::extend;
  int block = 0;
  std::string text;  // What `extend` adds.
};

// What one choice has gained since its last update.
struct Update {
  int choice = 0;
  std::optional<PromptProgress> progress;
  std::vector<Change> changes;
  size_t first_token = 0;  // The choice's tokens from here on are new.
  bool ended = false;
};

// The first token comes with the prompt, so the rate of output counts those after it.
double output_tokens_per_second(const Timings& timings);
double prompt_tokens_per_second(const Timings& timings);

}  // namespace pergola::server

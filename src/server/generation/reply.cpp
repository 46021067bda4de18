#include "server/generation/reply.h"

#include <fmt/format.h>

#include <ctime>
#include <random>

namespace pergola::server {

std::string Choice::joined(Block::Kind kind) const {
  std::string text;
  for (const Block& block : blocks) {
    if (block.kind == kind) text += block.text;
  }
  return text;
}

Usage Reply::usage() const {
  Usage usage;
  int prompt = -1;
  for (const Choice& choice : choices) {
    if (choice.prompt != prompt) {
      prompt = choice.prompt;
      usage.prompt_tokens += prompt_sizes[prompt];
      usage.cached_tokens += choice.timings.cached_tokens;
    }
    usage.output_tokens += choice.timings.output_tokens;
    usage.reasoning_tokens += choice.reasoning_tokens;
  }
  return usage;
}

std::string Reply::random_id() {
  thread_local std::random_device random;
  return fmt::format("{:08x}{:08x}{:08x}", random(), random(), random());
}

int64_t Reply::unix_time() { return std::time(nullptr); }

double output_tokens_per_second(const Timings& timings) {
  return timings.output_seconds > 0 ? (timings.output_tokens - 1) / timings.output_seconds : 0;
}

double prompt_tokens_per_second(const Timings& timings) {
  return timings.prompt_seconds > 0 ? timings.prompt_tokens / timings.prompt_seconds : 0;
}

}  // namespace pergola::server

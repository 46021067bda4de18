#pragma once

#include <nlohmann/json.hpp>

#include "lab/client.h"
#include "lab/dice.h"

namespace pergola::lab {

// One conversation as an agent holds it: a system text that others share, tools and their results, files, pictures,
// schemas and thinking. Every reply is greedy.
class Script {
 public:
  Script(uint64_t seed, int context);

  // The next turn's request.
  const Json& request() const { return request_; }
  // Adds the answer and a further turn. Returns false if the conversation is over instead.
  bool advance(const Answer& answer);

 private:
  Json question();
  std::string source_file();
  void begin_turn(const std::vector<ToolCall>& calls);

  Dice dice_;
  int context_;
  Json request_;
};

}  // namespace pergola::lab

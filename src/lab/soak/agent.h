#pragma once

#include <chrono>
#include <map>
#include <string>
#include <vector>

#include "lab/soak/script.h"
#include "lab/soak/tally.h"

namespace pergola::lab {

// A client that keeps a few conversations with each model, goes back in them, and often leaves early. It has each turn
// answered once without the cache or drafts, and holds every other answer to that one.
class Agent {
 public:
  Agent(Client client, Dice dice, int context, double tolerance, Tally& tally)
      : client_(std::move(client)), dice_(dice), context_(context), tolerance_(tolerance), tally_(tally) {}

  // Makes a request or two. Throws if one is refused.
  void act(const std::string& model);

 private:
  struct Turn {
    Json request;
    Answer reference;
  };

  struct Chat {
    Script script;
    std::vector<Turn> turns;
  };

  Chat new_chat();
  void go_on(Chat& chat);
  void rush(Json request);
  Turn take_turn(const Json& request);
  Answer ask(Json request, const std::function<void()>& on_piece = {});
  void check(const Answer& answer, const Answer& reference);
  void read_slowly(const Turn& turn);
  void cancel(const Json& request);
  void drop(Json request, std::chrono::milliseconds delay);

  Client client_;
  Dice dice_;
  int context_;
  double tolerance_;
  Tally& tally_;
  std::map<std::string, std::vector<Chat>> chats_;  // By model.
};

}  // namespace pergola::lab

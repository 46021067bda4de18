#include "lab/soak/agent.h"

#include <thread>

#include "lab/soak/agreement.h"
#include "lab/soak/dropped_connection.h"

namespace pergola::lab {
namespace {

using std::chrono::milliseconds;

constexpr size_t chats_per_model = 2;
// The last few of every so many requests are a rush.
constexpr int rush_period = 400;
constexpr int rush_requests = 6;

class HangUp : public std::exception {};

Json scored(Json request) {
  request.update({{"logprobs", true}, {"top_logprobs", 2}});
  return request;
}

}  // namespace

void Agent::act(const std::string& model) {
  client_.set_model(model);
  std::vector<Chat>& chats = chats_[model];
  while (chats.size() < chats_per_model) chats.push_back(new_chat());
  Chat& chat = chats[dice_.between(0, chats_per_model - 1)];

  if (tally_.requests % rush_period >= rush_period - rush_requests) return rush(chat.script.request());
  const int percent = dice_.between(0, 99);
  if (percent < 25) {
    // Leaving a new turn puts part of its prompt in the cache, and the retry is checked.
    const bool is_new = chat.turns.empty() || dice_.between(0, 1) == 0;
    const Json& request = is_new ? chat.script.request() : dice_.pick(chat.turns).request;
    return percent < 13 ? cancel(request) : drop(request, milliseconds((1 << dice_.between(0, 9)) - 1));
  }
  if (percent < 45 || chat.turns.empty()) return go_on(chat);
  const Turn& turn = dice_.pick(chat.turns);
  if (percent < 55) return read_slowly(turn);
  // Few clients ask for scores, and sampling is quicker without them. Under a schema, only they can tell a near-tie.
  const bool plain = percent < 70 && turn.request["response_format"].is_null();
  check(ask(plain ? turn.request : scored(turn.request)), turn.reference);
}

Agent::Chat Agent::new_chat() { return {Script(dice_.between(0, 1 << 30), context_)}; }

void Agent::go_on(Chat& chat) {
  chat.turns.push_back(take_turn(chat.script.request()));
  if (!chat.script.advance(chat.turns.back().reference)) chat = new_chat();
}

// Long replies at once outgrow the pool, so that some are paused, and a client may leave meanwhile.
void Agent::rush(Json request) {
  request.update({{"ignore_eos", true}, {"max_tokens", context_ / 3}, {"stop", nullptr}, {"response_format", nullptr}});
  if (dice_.between(0, 3) == 0) return drop(request, milliseconds(dice_.between(0, 3000)));
  take_turn(request);
}

Agent::Turn Agent::take_turn(const Json& request) {
  Json body = scored(request);
  const Answer answer = ask(body);
  body.update({{"cache_prompt", false}, {"fixed_drafts", {{"mtp_depth", 0}}}});
  ++tally_.requests;
  Turn turn{request, client_.generate(body)};
  check(answer, turn.reference);
  return turn;
}

Answer Agent::ask(Json request, const std::function<void()>& on_piece) {
  // A busy server finds that drafts do not pay, so some requests insist on a tree.
  if (dice_.between(0, 3) == 0) {
    const int depth = dice_.between(1, 3);
    request["fixed_drafts"] = {{"mtp_depth", depth}, {"rows", dice_.between(0, 6)}};
  }
  ++tally_.requests;
  Answer answer = client_.generate(std::move(request), on_piece);
  tally_.prompt_tokens += answer.prompt_tokens;
  tally_.cached_tokens += answer.cached_tokens.value_or(0);
  tally_.drafted_tokens += answer.drafted_tokens;
  tally_.accepted_tokens += answer.accepted_tokens;
  tally_.tool_calls += std::ssize(answer.calls);
  return answer;
}

void Agent::check(const Answer& answer, const Answer& reference) {
  const Agreement agreement = check_agreement(answer, reference, tolerance_);
  ++tally_.checked;
  tally_.parted += agreement.parted ? 1 : 0;
  tally_.add_drift(agreement.drift);
  if (agreement.fault.empty()) return;
  tally_.add_fault(fmt::format("a wrong answer from {}, with {} of {} tokens cached: {}", client_.model(),
                               answer.cached_tokens.value_or(0), answer.prompt_tokens, agreement.fault));
}

void Agent::read_slowly(const Turn& turn) {
  const milliseconds pause(dice_.between(5, 60));
  ++tally_.read_slowly;
  check(ask(scored(turn.request), [pause] { std::this_thread::sleep_for(pause); }), turn.reference);
}

void Agent::cancel(const Json& request) {
  int pieces_left = dice_.between(1, 4);
  try {
    ask(request, [&] {
      if (--pieces_left == 0) throw HangUp();
    });
  } catch (const HangUp&) {
    ++tally_.cancelled;
  }
}

void Agent::drop(Json request, milliseconds delay) {
  request.update({{"model", client_.model()}, {"stream", dice_.between(0, 1) == 0}});
  const double share = std::min(dice_.between(0, 300) / 100.0, 1.0);
  ++tally_.requests;
  ++tally_.dropped;
  drop_connection(client_.address(), to_text(request), share, delay);
}

}  // namespace pergola::lab

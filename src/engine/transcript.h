#pragma once

#include <array>
#include <deque>
#include <exception>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/error.h"
#include "engine/clock.h"
#include "engine/request.h"
#include "engine/sampling/banned_strings.h"
#include "engine/sampling/sampler.h"
#include "model/embedding.h"

namespace pergola {

class PictureEncoder;
struct PictureEncoding;

// One request's tokens, and all that decides which comes next and when they end. It knows nothing of devices or drafts,
// and is given the same picks in the same order whichever way they were computed.
class Transcript {
 public:
  Transcript(Request request, std::shared_ptr<Sink> sink, int context);
  Transcript(const Transcript&) = delete;
  Transcript& operator=(const Transcript&) = delete;

  const Request& request() const { return request_; }
  // The prompt and the output. A picture's tokens are negative, and stand for its content.
  std::span<const Token> tokens() const { return tokens_; }
  int size() const { return static_cast<int>(tokens_.size()); }
  int prompt_size() const { return static_cast<int>(request_.prompt.size()); }
  int max_size() const { return max_size_; }
  // Tokens before this will not be taken back, and may be committed. Fewer than max_tree_rows follow it.
  int firm_size() const;

  // Whether the pictures that have tokens in [first, last) are encoded. If not, it does a slice of that work, which may
  // end the request. It lets go of earlier pictures.
  bool prepare_pictures(int first, int last, PictureEncoder& encoder);
  RowInput input(int index) const;
  std::array<int32_t, 3> rotary_position(int index) const;  // Also past the end.

  // Walks a draft tree, for the Draw that follows each of its rows. `enter` returns false, and stays where it is, if
  // the constraint forbids the token. Everything entered must be left before the next pick.
  bool enter(Token draft);
  void leave();
  Draw draw(std::vector<Adjustment>& adjustments, std::span<uint32_t> mask);
  // The next token's, without a mask or log-probabilities.
  Draw draft_draw(std::vector<Adjustment>& adjustments) const;

  // Once the prompt is read: outputs the request's forced tokens.
  void start_output();
  // Takes the next token. Returns whether the output simply goes on from it.
  bool take(const Pick& pick);
  // The least that size() has been since the last call.
  int take_low_water();

  void report(int processed);
  void flush();
  void end(FinishReason reason, const std::string& error = "", const std::string& field = "");
  bool ended() const { return outcome_.has_value(); }
  // Tells the sink, once.
  void deliver_outcome();

  Timings& timings() { return timings_; }
  const Timings& timings() const { return timings_; }
  void leave_queue();

  // Runs code that calls the request's owner. An exception fails this request alone.
  template <typename Action>
  void guard(const Action& action) {
    try {
      action();
    } catch (const RequestError& error) {
      end(FinishReason::failed, error.what(), error.field());
    } catch (const std::exception& error) {
      end(FinishReason::failed, error.what());
    }
  }

 private:
  struct Picture {
    const PromptPicture* source = nullptr;
    int end = 0;
    int first_position = 0;  // Rotary.
    std::shared_ptr<PictureEncoding> encoding;
  };

  const Picture* picture_before(int index) const;
  bool is_stop(Token token) const;
  BannedStrings::Finding append(Token token);
  void truncate(int new_size);
  bool release(const Pick* pick);
  void release_forced();
  void update_constraint();

  Request request_;
  std::shared_ptr<Sink> sink_;
  int max_size_;
  std::vector<Token> tokens_;
  std::vector<Picture> pictures_;
  Sampler sampler_;
  BannedStrings banned_;

  int released_;  // Tokens from here on may start a banned string, and the sink has not seen them.
  int sink_held_ = 0;
  int low_water_;
  int constrained_;  // Tokens that the constraint has seen.
  std::deque<Pick> withheld_;
  std::deque<Token> forced_;
  bool output_started_ = false;
  bool unflushed_ = false;

  Timings timings_;
  Clock::time_point phase_start_ = Clock::now();
  bool has_first_token_ = false;
  std::optional<Outcome> outcome_;
};

}  // namespace pergola

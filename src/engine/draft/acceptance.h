#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

namespace pergola {

// What the two drafters say of a candidate, in classes whose rates of acceptance can be counted.
struct Evidence {
  static constexpr int share_bins = 10;
  static constexpr int mtp_classes = 2 + 2 * share_bins;
  static constexpr int lookup_classes = 14;
  static constexpr uint8_t not_asked = 0;
  static constexpr uint8_t passed_over = 1;     // MTP ranked other tokens.
  static constexpr uint8_t against_copy = 11;   // A copy is running, and goes on otherwise.
  static constexpr uint8_t rewritten = 12;      // It repeats an edit.
  static constexpr uint8_t not_rewritten = 13;  // It keeps what was edited before.

  uint8_t mtp = not_asked;
  uint8_t lookup = not_asked;

  // `share` is the candidate's part of the softmax over MTP's best tokens.
  static uint8_t of_mtp(float share, bool first_step);
  static uint8_t of_lookup(int strength, bool best_echo);

  // The chance of acceptance, before anything has been counted.
  float guess() const;
};

// The share of about the last `memory` trials that were hits. A guess stands in for the first few.
class RunningRate {
 public:
  RunningRate(float guess, float memory) : rate_(guess), memory_(memory) {}

  float rate() const { return rate_; }
  void record(bool hit) {
    trials_ = std::min(trials_ + 1, memory_);
    rate_ += ((hit ? 1.0F : 0.0F) - rate_) / trials_;
  }

 private:
  float rate_;
  float memory_;
  float trials_ = 3;
};

// Running rates of acceptance, given that the parent was accepted.
class Acceptance {
 public:
  // `memory` is roughly how many of a class's last trials count.
  explicit Acceptance(float memory) : memory_(memory) {}

  float estimate(Evidence evidence, float prior) const;
  void record(Evidence evidence, bool accepted);

 private:
  struct Tally {
    float hits = 0;
    float trials = 0;
  };

  float memory_;
  std::array<std::array<Tally, Evidence::lookup_classes>, Evidence::mtp_classes> tallies_;
};

}  // namespace pergola

#pragma once

#include <array>
#include <cstdint>

namespace pergola {

// What the two drafters say of a candidate, in classes whose rates of acceptance can be counted.
struct Evidence {
  static constexpr int share_bins = 10;
  static constexpr int mtp_classes = 2 + 2 * share_bins;
  static constexpr int lookup_classes = 11;
  static constexpr uint8_t not_asked = 0;
  static constexpr uint8_t passed_over = 1;  // MTP ranked other tokens.

  uint8_t mtp = not_asked;
  uint8_t lookup = not_asked;

  // `share` is the candidate's part of the softmax over MTP's best tokens.
  static uint8_t of_mtp(float share, bool first_step);
  static uint8_t of_lookup(int strength, bool best_echo);

  // The chance of acceptance, before anything has been counted.
  float guess() const;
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

#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "core/numeric.h"

namespace pergola {

// A place where the text has said before what it is saying now.
struct Echo {
  int source = 0;    // The index of the token that came next there.
  int strength = 0;  // The matching tokens, with a bonus for resuming a copy. 0 where there is no echo.
};

// Finds echoes in one sequence, in a time that does not grow with its length.
class LookupIndex {
 public:
  static constexpr int max_strength = 32;

  // `capacity` is the most tokens that the sequence can reach.
  LookupIndex(std::span<const Token> prompt, int capacity);

  // The two best, which go on differently. The first `firm_size` tokens will never change.
  std::array<Echo, 2> find(std::span<const Token> tokens, int firm_size);

 private:
  static constexpr std::array<int, 3> orders = {5, 2, 1};

  // Chains of the places that follow each run of `order` tokens, the latest first.
  struct Table {
    std::vector<int32_t> latest;
    std::vector<int32_t> earlier;
  };

  size_t bucket(std::span<const Token> tokens, int end, int order) const;
  void extend(std::span<const Token> tokens);

  std::array<Table, orders.size()> tables_;
  int indexed_ = 0;
  // The last long echo, and the sequence's length then.
  int copy_source_ = 0;
  int copy_size_ = 0;
};

}  // namespace pergola

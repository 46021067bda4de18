#pragma once

#include <cstdint>
#include <iterator>
#include <utility>

#include "core/numeric.h"

namespace pergola::lab {

// Seeded choices that are the same on every machine, as the standard distributions are not. The order in which a
// call's arguments are evaluated is not fixed either, so throw once in each statement.
class Dice {
 public:
  Dice(uint64_t seed, uint64_t stream) : seed_(random_bits(seed, stream)) {}

  // Both ends included.
  int between(int least, int most) {
    return least + static_cast<int>(random_bits(seed_, count_++) % static_cast<uint64_t>(most - least + 1));
  }

  template <typename Items>
  const auto& pick(const Items& items) {
    return items[between(0, static_cast<int>(std::size(items)) - 1)];
  }

  template <typename Items>
  Items shuffled(Items items) {
    for (int last = static_cast<int>(std::size(items)) - 1; last > 0; --last) {
      std::swap(items[last], items[between(0, last)]);
    }
    return items;
  }

 private:
  uint64_t seed_;
  uint64_t count_ = 0;
};

}  // namespace pergola::lab

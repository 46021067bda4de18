#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "core/numeric.h"

namespace pergola {

// A place where the text has said before what it is saying now.
struct Echo {
  int source = 0;    // The index of the token that came next there.
  int strength = 0;  // The matching tokens, with a bonus for resuming a copy. 0 where there is no echo.
};

// A change that a copy has made before, and may make again.
struct Rewrite {
  std::span<const Token> written;
  int skipped = 0;  // The source's tokens that it stands for.
};

// Finds echoes in one sequence, in a time that does not grow with its length.
class LookupIndex {
 public:
  static constexpr int max_strength = 32;
  static constexpr int copy_strength = 8;  // From here on, an echo is taken for a copy.

  // `capacity` is the most tokens that the sequence can reach.
  LookupIndex(std::span<const Token> prompt, int capacity);

  // The two best, which go on differently. The first `firm_size` tokens will never change.
  std::array<Echo, 2> find(std::span<const Token> tokens, int firm_size);
  // The same for `tokens`, as last given to `find`, and then a path of at most max_tree_rows drafts.
  std::array<Echo, 2> follow(std::span<const Token> tokens, std::span<const Token> path) const;
  // What a recent copy wrote when it came to the same tokens as those at `source`.
  std::optional<Rewrite> rewrite_at(std::span<const Token> tokens, int source) const;

 private:
  static constexpr std::array<int, 3> orders = {5, 2, 1};

  // Chains of the places that follow each run of `order` tokens, the latest first.
  struct Table {
    std::vector<int32_t> latest;
    std::vector<int32_t> earlier;
  };

  // The tokens from `source` to `source_end` were copied as those from `copy` to `copy_end`.
  struct Edit {
    int source = 0;
    int source_end = 0;
    int copy = 0;
    int copy_end = 0;
  };

  size_t bucket(std::span<const Token> run) const;
  void extend(std::span<const Token> tokens);
  void note_edit(std::span<const Token> tokens, int firm_size, int resumed_source);

  std::array<Table, orders.size()> tables_;
  int indexed_ = 0;
  // The last long echo, and the sequence's length then.
  int copy_source_ = 0;
  int copy_size_ = 0;
  std::array<Edit, 4> edits_;  // The latest first.
};

}  // namespace pergola

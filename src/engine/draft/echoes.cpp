#include "engine/draft/echoes.h"

#include <algorithm>
#include <array>
#include <utility>

namespace pergola {
namespace {

constexpr int second_echo_depth = 3;
// The rest of a tree is kept for MTP.
constexpr int most_nodes = DraftTree::capacity / 2;

// A place in the tree, with the drafts that lead to it.
class Cursor {
 public:
  Cursor(Sequence& sequence, const LookupIndex& lookup, int node, int depth_limit)
      : tree_(sequence.tree), lookup_(lookup), tokens_(sequence.text.tokens()), node_(node), depth_limit_(depth_limit) {
    for (int index = node; index > 0; index = tree_[index].parent) path_[tree_[index].depth - 1] = tree_[index].token;
  }

  std::span<const Token> path() const { return std::span(path_).first(depth()); }

  void add(const std::array<Echo, 2>& echoes) const {
    tree_[node_].echoed = true;
    if (echoes[0].strength > 0) Cursor(*this).copy(echoes[0]);
    if (echoes[1].strength == 0) return;
    Cursor second = *this;
    second.depth_limit_ = std::min(depth_limit_, depth() + second_echo_depth);
    second.copy(echoes[1], Evidence::of_lookup(echoes[1].strength, false));
  }

 private:
  int depth() const { return tree_[node_].depth; }

  bool descend(Token token, uint8_t evidence) {
    if (token < 0 || depth() >= depth_limit_ || tree_.size() >= most_nodes) return false;
    tree_[node_].echoed = true;
    path_[depth()] = token;
    node_ = tree_.add_child(node_, token);
    if (uint8_t& known = tree_[node_].evidence.lookup; known == Evidence::not_asked) known = evidence;
    return true;
  }

  // Where the source has what an earlier copy changed, a branch makes the same change and copies on.
  void copy(Echo echo, uint8_t evidence = Evidence::not_asked) {
    for (bool may_branch = true; depth() < depth_limit_; ++echo.source, ++echo.strength) {
      const bool is_copy = echo.strength >= LookupIndex::copy_strength;
      tree_[node_].copying |= is_copy;
      const std::optional<Rewrite> rewrite =
          may_branch && is_copy ? lookup_.rewrite_at(tokens_, echo.source) : std::nullopt;
      if (rewrite) {
        Cursor(*this).apply(*rewrite, echo);
        evidence = Evidence::not_rewritten;
        // One that is kept is unlikely to be followed by one that is changed.
        may_branch = false;
      }
      if (evidence == Evidence::not_asked) evidence = Evidence::of_lookup(echo.strength, true);
      // An echo that runs into the present repeats itself.
      const auto beyond = echo.source - std::ssize(tokens_);
      if (!descend(beyond < 0 ? tokens_[echo.source] : path_[beyond], std::exchange(evidence, Evidence::not_asked)))
        return;
    }
  }

  void apply(const Rewrite& rewrite, const Echo& echo) {
    const uint8_t sure = Evidence::of_lookup(echo.strength, true);
    uint8_t evidence = Evidence::rewritten;
    for (const Token token : rewrite.written) {
      if (!descend(token, std::exchange(evidence, sure))) return;
    }
    // The place of an insertion would ask for it again.
    const int source = echo.source + rewrite.skipped;
    if (descend(tokens_[source], evidence)) copy({source + 1, echo.strength});
  }

  DraftTree& tree_;
  const LookupIndex& lookup_;
  std::span<const Token> tokens_;
  std::array<Token, max_tree_rows> path_ = {};
  int node_;
  int depth_limit_;
};

}  // namespace

void add_root_echoes(Sequence& sequence, int depth_limit) {
  if (!sequence.lookup || depth_limit == 0) return;
  Cursor(sequence, *sequence.lookup, 0, depth_limit)
      .add(sequence.lookup->find(sequence.text.tokens(), sequence.text.firm_size()));
}

void add_echoes_below(Sequence& sequence, int node, int depth_limit) {
  if (!sequence.lookup) return;
  const Cursor cursor(sequence, *sequence.lookup, node, depth_limit);
  cursor.add(sequence.lookup->follow(sequence.text.tokens(), cursor.path()));
}

}  // namespace pergola

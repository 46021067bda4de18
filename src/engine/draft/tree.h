#pragma once

#include <span>
#include <vector>

#include "backend/layout.h"
#include "core/numeric.h"
#include "engine/draft/acceptance.h"

namespace pergola {

struct DraftNode {
  Token token = 0;
  int parent = -1;
  int depth = 0;
  Evidence evidence;
  float probability = 1;  // That the whole path to it is accepted.
  float unclaimed = 1;    // The chance, if it is accepted, that none of its children is.

  bool chosen = false;    // For verification.
  bool echoed = false;    // Lookup has said what follows it.
  bool copying = false;   // And was sure.
  bool expanded = false;  // The MTP layer has read it, or is about to.
  int cell = 0;           // What that gave.
  int mtp_favourite = -1;
  int row = 0;  // In the last `order` that held it.
};

// One sequence's candidates for a round. Node 0 is its last token; parents come before their children.
class DraftTree {
 public:
  static constexpr int capacity = 256;

  DraftTree();
  void reset(Token root);

  int size() const { return static_cast<int>(nodes_.size()); }
  DraftNode& operator[](int index) { return nodes_[index]; }
  std::span<DraftNode> nodes() { return nodes_; }

  int find_child(int parent, Token token) const;  // Or -1.
  // The same child if it is there already, or -1 if the tree is full.
  int add_child(int parent, Token token);

  // Sets the probabilities from one stream's counts, and all streams' where those are few.
  void estimate(const Acceptance& stream, const Acceptance& overall);

  // The nodes below the root that have `flag`, depth first with the likeliest child first. Sets their `row` to their
  // place in the result, and the root's to -1.
  std::span<const int> order(bool DraftNode::* flag);

 private:
  void visit(int parent);

  std::vector<DraftNode> nodes_;
  std::vector<int> flagged_;
  std::vector<int> order_;
};

}  // namespace pergola

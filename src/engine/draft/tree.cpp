#include "engine/draft/tree.h"

#include <algorithm>
#include <array>
#include <functional>

namespace pergola {

DraftTree::DraftTree() {
  nodes_.reserve(capacity);
  flagged_.reserve(capacity);
  order_.reserve(capacity);
}

void DraftTree::reset(Token root) { nodes_.assign(1, {.token = root}); }

int DraftTree::find_child(int parent, Token token) const {
  for (int index = parent + 1; index < size(); ++index) {
    if (nodes_[index].parent == parent && nodes_[index].token == token) return index;
  }
  return -1;
}

int DraftTree::add_child(int parent, Token token) {
  const int child = find_child(parent, token);
  if (child >= 0 || size() == capacity) return child;
  nodes_.push_back({.token = token, .parent = parent, .depth = nodes_[parent].depth + 1});
  return size() - 1;
}

void DraftTree::estimate(const Acceptance& stream, const Acceptance& overall) {
  // Below 1, so that a child always ranks after its parent.
  constexpr float greatest_claim = 0.995F;
  std::array<float, capacity> claimed = {};
  for (DraftNode& node : nodes().subspan(1)) {
    node.probability = stream.estimate(node.evidence, overall.estimate(node.evidence, node.evidence.guess()));
    claimed[node.parent] += node.probability;
  }
  for (int index = 0; index < size(); ++index) {
    DraftNode& node = nodes_[index];
    node.unclaimed = 1 - std::min(claimed[index], greatest_claim);
    if (index == 0) continue;
    node.probability *=
        nodes_[node.parent].probability * greatest_claim / std::max(claimed[node.parent], greatest_claim);
  }
}

std::span<const int> DraftTree::order(bool DraftNode::* flag) {
  flagged_.clear();
  for (int index = 1; index < size(); ++index) {
    if (nodes_[index].*flag) flagged_.push_back(index);
  }
  std::ranges::sort(flagged_, std::greater(), [this](int index) { return nodes_[index].probability; });
  order_.clear();
  nodes_[0].row = -1;
  visit(0);
  return order_;
}

void DraftTree::visit(int parent) {
  for (const int index : flagged_) {
    if (nodes_[index].parent != parent) continue;
    nodes_[index].row = static_cast<int>(order_.size());
    order_.push_back(index);
    visit(index);
  }
}

}  // namespace pergola

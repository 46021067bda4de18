#include "engine/draft/vocabulary.h"

#include <algorithm>

namespace pergola {
namespace {

constexpr int group_tokens = 128;
constexpr int half_life = 8192;  // In tokens.

}  // namespace

DraftVocabulary::DraftVocabulary(int vocabulary_size, int group_count) {
  const int all_groups = vocabulary_size / group_tokens;
  if (vocabulary_size % group_tokens != 0 || all_groups < 2 * group_count) return;
  weights_.resize(all_groups);
  included_.resize(all_groups);
  for (int group = 0; group < group_count; ++group) {
    groups_.push_back(group);
    included_[group] = true;
    weights_[group] = 0.25F * static_cast<float>(group_count) / static_cast<float>(group + 1);
  }
}

void DraftVocabulary::note(std::span<const Token> tokens) {
  if (groups_.empty()) return;
  for (const Token token : tokens) {
    if (token < 0) continue;
    if (++uses_since_fading_ == half_life) {
      uses_since_fading_ = 0;
      for (float& weight : weights_) weight /= 2;
    }
    const int group = token / group_tokens;
    weights_[group] += 1;
    if (included_[group]) continue;
    const auto least = std::ranges::min_element(groups_, {}, [this](int member) { return weights_[member]; });
    if (weights_[*least] >= weights_[group]) continue;
    included_[*least] = false;
    included_[group] = true;
    groups_.erase(least);
    groups_.insert(std::ranges::lower_bound(groups_, group), group);
  }
}

}  // namespace pergola

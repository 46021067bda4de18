#pragma once

#include <map>
#include <memory>
#include <string>

#include "convert/quantizer.h"
#include "model/model_files.h"

namespace pergola::convert {

// A model with some of its matrices replaced. The source must outlive it.
class PatchedCheckpoint final : public Checkpoint {
 public:
  using Patches = std::map<std::string, OwnedMatrix, std::less<>>;

  explicit PatchedCheckpoint(const Checkpoint& source) : source_(source) {}

  void replace(OwnedMatrix patch) {
    const std::string key = patch.matrix.name;
    patches_.insert_or_assign(key, std::move(patch));
  }
  void replace(std::vector<OwnedMatrix> patches) {
    for (OwnedMatrix& patch : patches) replace(std::move(patch));
  }
  const Patches& patches() const { return patches_; }

  Matrix matrix(std::string_view key) const override {
    const auto found = patches_.find(key);
    return found != patches_.end() ? found->second.matrix : source_.matrix(key);
  }

  const ModelConfig& config() const override { return source_.config(); }
  bool contains(std::string_view key) const override { return source_.contains(key); }
  std::vector<float> vector(std::string_view key) const override { return source_.vector(key); }
  TextAssets read_text_assets() const override { return source_.read_text_assets(); }
  std::string name() const override { return source_.name(); }
  std::string description() const override { return source_.description(); }
  std::string fingerprint() const override { return source_.fingerprint() + " patched"; }

 private:
  const Checkpoint& source_;
  Patches patches_;
};

// Without its MTP head, and without owning it.
inline ModelFiles trunk_of(const Checkpoint& checkpoint) {
  return {.trunk = std::shared_ptr<const Checkpoint>(std::shared_ptr<void>(), &checkpoint)};
}

}  // namespace pergola::convert

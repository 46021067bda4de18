#pragma once

#include <deque>
#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "formats/checkpoint.h"
#include "formats/safetensors.h"

namespace pergola::convert {

inline constexpr std::string_view vision_prefix = "model.visual.";

// A folder of unquantized weights, both as a model and as the tensors that its files hold.
class Source {
 public:
  // Refuses by name whatever cannot be converted, short of reading the weights.
  explicit Source(const std::filesystem::path& folder);

  // Reads all the weights, and refuses any that are not finite.
  void check_values(int thread_count) const;

  const std::filesystem::path& folder() const { return folder_; }
  const Checkpoint& model() const { return *model_; }
  bool has_mtp() const { return model_->contains("mtp.fc"); }
  bool has_vision() const { return !vision_matrices_.empty(); }

  const std::map<std::string, const Safetensor*>& tensors() const { return tensors_; }
  // The trunk's prefix here, and in an EXL3 folder.
  const std::string& prefix() const { return prefix_; }
  std::string output_prefix() const { return model_->config().attention.gated ? "model.language_model." : "model."; }

  // The tower's linear layers under their full EXL3 names, with their biases, and with each qkv in its three parts.
  const std::vector<Matrix>& vision_matrices() const { return vision_matrices_; }

 private:
  void add_vision_matrix(const Safetensor& weight);

  std::filesystem::path folder_;
  std::unique_ptr<Checkpoint> model_;
  std::deque<SafetensorsFile> files_;
  std::map<std::string, const Safetensor*> tensors_;
  std::string prefix_;
  std::vector<Matrix> vision_matrices_;
};

// Of a tensor of BF16, F16 or F32.
std::vector<float> float_values(const Safetensor& tensor);

}  // namespace pergola::convert

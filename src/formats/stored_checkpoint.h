#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <unordered_map>

#include "core/error.h"
#include "core/mapped_file.h"
#include "formats/checkpoint.h"
#include "formats/tensor_list.h"

// What the readers of folders and of GGUF files share.
namespace pergola {

// EXL3's scales as stored: 16-bit floats or, in old files, a sign bit each.
struct StoredScales {
  std::span<const std::byte> bytes;
  bool packed_signs = false;
};

// Where a tensor is and how to read it. It is small, for there are tens of thousands.
struct StoredTensor {
  enum class Change : uint8_t { none, add_one, negate_exponential };

  TensorType type = TensorType::f32;
  int outputs = 0;
  int inputs = 0;
  std::span<const std::byte> bytes;
  Change change = Change::none;
  int half_bits = 0;
  Codebook codebook = Codebook::mul1;
  StoredScales input_scales, output_scales;
};

Matrix view_tensor(const std::string& name, const StoredTensor& stored);

class StoredCheckpoint : public Checkpoint {
 public:
  const ModelConfig& config() const override { return config_; }
  bool contains(std::string_view name) const override;
  Matrix matrix(std::string_view name) const override;
  std::vector<float> vector(std::string_view name) const override;
  std::string name() const override { return name_; }
  std::string description() const override { return description_; }
  std::string fingerprint() const override;

 protected:
  // The type that holds most of the projections' weights, and their mean rate.
  struct Census {
    TensorType type;
    Codebook codebook;
    double bits_per_weight;
  };
  Census take_census() const;

  ModelConfig config_;
  std::string name_;
  std::string description_;
  std::string identity_;  // Of every file that decides the model's output.
  std::unordered_map<std::string, StoredTensor> tensors_;

 private:
  // The entry of a name, which for a tied head is the embedding's.
  const std::pair<const std::string, StoredTensor>& find(std::string_view name) const;
};

// Runs `read`, and puts the file's name before the message of any Error.
template <typename Read>
auto reading(const std::filesystem::path& path, const Read& read) {
  try {
    return read();
  } catch (const Error& error) {
    if (std::string_view(error.what()).find(path.string()) != std::string_view::npos) throw;
    fail("{}: {}", path.string(), error.what());
  }
}

// Names what a file is when it is something that failed downloads leave behind.
void refuse_placeholder(const MappedFile& file);

// "[2, 3]"
std::string describe_shape(std::span<const uint64_t> shape);

// Splits "left right".
std::pair<std::string, std::string> split_merge(std::string_view merge);

// Adds the ids of the end-of-sequence token and of the family's two stop tokens, which files often leave out.
void complete_stop_tokens(TextAssets& assets);

// Pergola's own chat template in the conventions of Qwen3.5.
std::string_view builtin_chat_template();

std::unique_ptr<Checkpoint> open_folder(const std::filesystem::path& folder);
std::unique_ptr<Checkpoint> open_gguf(const std::filesystem::path& path);

}  // namespace pergola

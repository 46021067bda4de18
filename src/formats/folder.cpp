#include <fmt/format.h>

#include <cmath>
#include <deque>

#include "formats/blocks.h"
#include "formats/folder_json.h"
#include "formats/names.h"
#include "formats/safetensors.h"
#include "formats/scalars.h"
#include "formats/stored_checkpoint.h"
#include "formats/tower/reader.h"
#include "formats/trellis.h"

namespace pergola {
namespace {

namespace fs = std::filesystem;
using Shape = std::vector<uint64_t>;

uint64_t padded(uint64_t size) { return round_up<uint64_t>(size, hadamard_width); }

[[noreturn]] void refuse_shape(const Safetensor& tensor, const Shape& expected) {
  fail("tensor {} has the shape {}, but config.json implies {}", tensor.name, describe_shape(tensor.shape),
       describe_shape(expected));
}

void check_layout(const Safetensor& tensor, std::string_view dtype, const Shape& shape) {
  if (tensor.dtype != dtype) fail("tensor {} has the type {}, but must have {}", tensor.name, tensor.dtype, dtype);
  if (tensor.shape != shape) refuse_shape(tensor, shape);
}

TensorType float_type(const Safetensor& tensor) {
  const std::optional<TensorType> type = find_block_type(tensor.dtype);
  if (!type) fail("tensor {} has the unsupported type {}: use EXL3, GGUF, BF16, F16 or F32", tensor.name, tensor.dtype);
  return *type;
}

// A snapshot in the hub cache lies in models--OWNER--REPO/snapshots/COMMIT.
std::string folder_name(const fs::path& folder) {
  const fs::path path = fs::canonical(folder);
  const std::string repository = path.parent_path().parent_path().filename();
  return repository.starts_with("models--") ? repository.substr(repository.rfind("--") + 2) : path.filename().string();
}

class FolderCheckpoint : public StoredCheckpoint {
 public:
  FolderCheckpoint(const fs::path& folder, const std::vector<fs::path>& paths) : folder_(folder) {
    const MappedFile config_file(folder / "config.json");
    settings_ = read_folder_config(config_file);
    config_ = settings_.model;
    name_ = folder_name(folder);
    identity_ = config_file.text();
    index_files(paths);

    const bool has_mtp = has_weights("mtp.fc");
    const TensorVisitor add = [&](const TensorSpec& spec) { add_tensor(spec); };
    if (find_trunk() || !has_mtp) visit_trunk_tensors(config_, add);
    if (has_mtp) visit_mtp_tensors(config_, add);
    std::erase_if(index_, [](const auto& entry) { return entry.first.find("visual.") == std::string_view::npos; });

    const Census census = take_census();
    description_ = census.type == TensorType::exl3 ? describe_exl3(census.bits_per_weight, census.codebook)
                                                   : std::string(tensor_type_name(census.type));
  }

  TextAssets read_text_assets() const override { return read_folder_text_assets(folder_, settings_); }

  std::unique_ptr<TowerWeights> find_tower() const override {
    const std::string prefix = has_weights("visual.pos_embed") ? "visual." : "model.visual.";
    if (!has_weights(prefix + "pos_embed")) return nullptr;
    return reading(folder_, [&] {
      auto tower = read_tower(read_folder_tower_config(folder_), [&](const std::string& name, int outputs, int inputs) {
        return tower_tensor(prefix + name, outputs, inputs);
      });
      tower->origin = "the model's own files";
      tower->fingerprint = fingerprint();
      return tower;
    });
  }

 private:
  std::optional<Matrix> tower_tensor(const std::string& name, int outputs, int inputs) const {
    const std::string stem = name.substr(0, name.rfind('.'));
    const Safetensor* trellis = name.ends_with(".weight") ? find(stem + ".trellis") : nullptr;
    const Safetensor* tensor = find(name);
    StoredTensor stored{.outputs = outputs, .inputs = inputs};
    if (trellis != nullptr) {
      read_exl3(stem, *trellis, stored);
    } else if (tensor == nullptr) {
      return std::nullopt;
    } else if (tensor->shape == Shape{static_cast<uint64_t>(outputs), 3, 2, patch_side, patch_side} ||
               (outputs == 1 && tensor->shape == Shape{padded(inputs)})) {
      stored.type = float_type(*tensor);
      stored.bytes = tensor->bytes;
    } else {
      read_plain(*tensor, stored);
    }
    return view_tensor(name, stored);
  }

  // The index file is not consulted: some models keep tensors in files that it omits.
  void index_files(const std::vector<fs::path>& paths) {
    if (paths.empty()) fail("there is no .safetensors file here");
    for (const fs::path& path : paths) {
      for (const std::string& part : split_file_parts(path)) {
        if (!fs::exists(part)) fail("the part {} is missing", part);
      }
      const SafetensorsFile& file = files_.emplace_back(path);
      identity_ += file.file().identity();
      index_.reserve(index_.size() + file.tensors().size());
      for (const Safetensor& tensor : file.tensors()) {
        const auto [entry, is_new] = index_.emplace(tensor.name, &tensor);
        if (!is_new && !std::ranges::equal(entry->second->bytes, tensor.bytes)) {
          fail("tensor {} of {} has a different copy beside it: keep one model to a folder", tensor.name,
               path.string());
        }
      }
    }
  }

  bool find_trunk() {
    for (const char* prefix : {"model.language_model.", "language_model.model.", "model."}) {
      prefix_ = prefix;
      if (!has_weights(prefix_ + "embed_tokens")) continue;
      // MLX's exports, known by their transposed convolution, have the one already added to their norms.
      const Safetensor* convolution = find(prefix_ + "layers.0.linear_attn.conv1d.weight");
      norms_include_one_ = convolution != nullptr && convolution->shape.size() == 3 && convolution->shape[2] == 1;
      return true;
    }
    return false;
  }

  const Safetensor* find(const std::string& name) const {
    const auto found = index_.find(name);
    return found == index_.end() ? nullptr : found->second;
  }

  const Safetensor& at(const std::string& name) const {
    const Safetensor* tensor = find(name);
    if (tensor == nullptr) fail("tensor {} is missing", name);
    return *tensor;
  }

  bool has_weights(const std::string& stem) const {
    return find(stem + ".weight") != nullptr || find(stem + ".trellis") != nullptr;
  }

  void add_tensor(const TensorSpec& spec) {
    std::string stem = folder_tensor_stem(spec, prefix_);
    if (spec.role == TensorRole::head && !has_weights(stem)) {
      if (has_weights("language_model." + stem)) {
        stem = "language_model." + stem;
      } else if (settings_.tied_embeddings && tensors_.at("embed_tokens").type != TensorType::exl3_embedding) {
        return;
      }
    }
    StoredTensor stored{.outputs = spec.outputs, .inputs = spec.inputs};
    if (const Safetensor* trellis = find(stem + ".trellis")) {
      if (spec.role == TensorRole::embedding) {
        read_quantized_embedding(stem, *trellis, stored);
      } else {
        read_exl3(stem, *trellis, stored);
      }
    } else if (spec.expert >= 0 && !has_weights(stem) && find(fused_name(spec, stem)) != nullptr) {
      read_fused_expert(spec, at(fused_name(spec, stem)), stored);
    } else {
      read_plain(at(stem + folder_tensor_suffix(spec)), stored);
    }
    if (spec.role == TensorRole::norm && config_.attention.gated && !norms_include_one_) {
      stored.change = StoredTensor::Change::add_one;
    }
    if (spec.role == TensorRole::decay) stored.change = StoredTensor::Change::negate_exponential;
    tensors_.emplace(spec.name(), stored);
  }

  void read_plain(const Safetensor& tensor, StoredTensor& stored) const {
    stored.type = float_type(tensor);
    stored.bytes = tensor.bytes;
    const uint64_t outputs = stored.outputs;
    const uint64_t inputs = stored.inputs;
    Shape expected = {outputs, inputs};
    Shape squeezed = tensor.shape;
    std::erase(expected, 1);
    std::erase(squeezed, 1);
    if (squeezed == expected) return;
    if (tensor.shape != Shape{padded(outputs), padded(inputs)}) refuse_shape(tensor, expected);

    // An EXL3 folder may pad the matrices that it leaves at 16 bits.
    const size_t element_bytes = block_geometry(stored.type).bytes;
    stored.bytes = stored.bytes.first(outputs * padded(inputs) * element_bytes);
    if (inputs == padded(inputs)) return;
    std::vector<std::byte>& copy = trimmed_.emplace_back();
    for (size_t row = 0; row < outputs; ++row) {
      const auto kept = tensor.bytes.subspan(row * padded(inputs) * element_bytes, inputs * element_bytes);
      copy.insert(copy.end(), kept.begin(), kept.end());
    }
    stored.bytes = copy;
  }

  static std::string fused_name(const TensorSpec& spec, const std::string& stem) {
    return stem.substr(0, stem.find("experts.")) +
           (spec.leaf.ends_with("down_proj") ? "experts.down_proj" : "experts.gate_up_proj");
  }

  void read_fused_expert(const TensorSpec& spec, const Safetensor& fused, StoredTensor& stored) const {
    const uint64_t count = config_.experts.count;
    const uint64_t parts = spec.leaf.ends_with("down_proj") ? 1 : 2;
    check_layout(fused, fused.dtype, {count, parts * spec.outputs, static_cast<uint64_t>(spec.inputs)});
    const size_t size = fused.bytes.size() / (count * parts);
    stored.type = float_type(fused);
    stored.bytes = fused.bytes.subspan((spec.expert * parts + (spec.leaf.ends_with("up_proj") ? 1 : 0)) * size, size);
  }

  StoredScales read_scales(const std::string& name, uint64_t count) const {
    const Safetensor* signs = find(name + "h") == nullptr ? find(name) : nullptr;
    if (signs != nullptr) {
      check_layout(*signs, "I16", {count / 16});
      return {signs->bytes, true};
    }
    const Safetensor& scales = at(name + "h");
    check_layout(scales, "F16", {count});
    return {scales.bytes};
  }

  Codebook read_codebook(const std::string& stem) const {
    const Safetensor* mcg = find(stem + ".mcg");
    const Safetensor* mul1 = find(stem + ".mul1");
    if (mcg != nullptr && mul1 != nullptr) fail("{} is marked with both the mcg and the mul1 codebook", stem);
    if (mcg == nullptr && mul1 == nullptr) return Codebook::three_instruction;
    const Codebook codebook = mcg != nullptr ? Codebook::mcg : Codebook::mul1;
    const Safetensor& marker = mcg != nullptr ? *mcg : *mul1;
    // Each marker read is a seek on a cold disk, and a layer's experts must share a codebook: the first speaks for all.
    const bool is_later_expert =
        stem.find(".experts.") != std::string::npos && stem.find(".experts.0.") == std::string::npos;
    if (marker.bytes.size() != 4 ||
        (!is_later_expert && load_unaligned<uint32_t>(marker.bytes.data()) != codebook_hash(codebook).multiplier)) {
      fail("tensor {} names an unknown codebook", marker.name);
    }
    return codebook;
  }

  void read_exl3(const std::string& stem, const Safetensor& trellis, StoredTensor& stored) const {
    const uint64_t words = trellis.shape.empty() ? 0 : trellis.shape.back();
    check_layout(trellis, "I16",
                 {padded(stored.inputs) / trellis_tile_side, padded(stored.outputs) / trellis_tile_side, words});
    stored.type = TensorType::exl3;
    stored.bytes = trellis.bytes;
    stored.codebook = read_codebook(stem);
    stored.half_bits = static_cast<int>(words / 8);
    if (words % 8 != 0 || !is_trellis_rate(stored.half_bits, stored.codebook)) {
      fail("tensor {} has {} bits a weight, which is no rate of the {} codebook", trellis.name,
           static_cast<double>(words) / 16, codebook_name(stored.codebook));
    }
    stored.input_scales = read_scales(stem + ".su", padded(stored.inputs));
    stored.output_scales = read_scales(stem + ".sv", padded(stored.outputs));
  }

  void read_quantized_embedding(const std::string& stem, const Safetensor& trellis, StoredTensor& stored) const {
    const uint64_t records = divide_up(stored.inputs, embedding_record_weights);
    const uint64_t words = trellis.shape.empty() ? 0 : trellis.shape.back();
    stored.half_bits = 2 * static_cast<int>(std::clamp<uint64_t>(words / records / 16, 1, 8));
    check_layout(trellis, "I16",
                 {static_cast<uint64_t>(stored.outputs), records * embedding_record_bytes(stored.half_bits) / 2});
    const Safetensor& signs = at(stem + ".signs");
    check_layout(signs, "F16", {records, embedding_record_weights});
    stored.type = TensorType::exl3_embedding;
    stored.bytes = trellis.bytes;
    stored.input_scales = {signs.bytes};
  }

  fs::path folder_;
  FolderConfig settings_;
  std::deque<SafetensorsFile> files_;
  mutable std::deque<std::vector<std::byte>> trimmed_;

  // Used while opening. The index keeps the vision tower's tensors.
  std::unordered_map<std::string_view, const Safetensor*> index_;
  std::string prefix_;
  bool norms_include_one_ = false;
};

}  // namespace

std::unique_ptr<Checkpoint> open_folder(const fs::path& folder) {
  std::vector<fs::path> safetensors;
  std::vector<std::string> gguf_files;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    const std::string name = entry.path().filename();
    if (name.starts_with(".")) continue;
    if (name.ends_with(".safetensors")) safetensors.push_back(entry.path());
    if (is_gguf_model_name(name)) gguf_files.push_back(name);
  }
  std::ranges::sort(safetensors);
  std::ranges::sort(gguf_files);
  if (safetensors.empty() && gguf_files.size() == 1) return open_gguf(folder / gguf_files[0]);
  return reading(folder, [&] {
    if (safetensors.empty() && !gguf_files.empty()) {
      fail("there are several GGUF models here; name one, such as {}", gguf_files[0]);
    }
    if (!fs::exists(folder / "config.json")) fail("there is no model here: neither config.json nor a GGUF file");
    return std::make_unique<FolderCheckpoint>(folder, safetensors);
  });
}

}  // namespace pergola

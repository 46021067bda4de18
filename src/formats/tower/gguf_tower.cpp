#include <fmt/format.h>

#include <array>
#include <cctype>
#include <map>
#include <numeric>

#include "core/strings.h"
#include "formats/gguf_file.h"
#include "formats/names.h"
#include "formats/stored_checkpoint.h"
#include "formats/tower/reader.h"

namespace pergola {
namespace {

namespace fs = std::filesystem;

// From llama.cpp's spelling, or Ollama's, to Hugging Face's.
std::string canonical_name(std::string_view stored) {
  static constexpr auto spellings =
      std::to_array<std::pair<std::string_view, std::string_view>>({{"v.patch_embd.", "v.patch_embed."},
                                                                    {"v.patch_embed.", "v.patch_embed.proj."},
                                                                    {"v.position_embd.", "v.pos_embed."},
                                                                    {"v.blk.", "v.blocks."},
                                                                    {"v.post_ln.", "v.merger.norm."},
                                                                    {"mm.0.", "v.merger.linear_fc1."},
                                                                    {"mm.2.", "v.merger.linear_fc2."},
                                                                    {".ln1.", ".norm1."},
                                                                    {".ln2.", ".norm2."},
                                                                    {".attn_qkv.", ".attn.qkv."},
                                                                    {".attn_q.", ".attn.q_proj."},
                                                                    {".attn_k.", ".attn.k_proj."},
                                                                    {".attn_v.", ".attn.v_proj."},
                                                                    {".attn_out.", ".attn.proj."},
                                                                    {".ffn_up.", ".mlp.linear_fc1."},
                                                                    {".ffn_down.", ".mlp.linear_fc2."}});
  std::string name(stored);
  for (const auto& [from, to] : spellings) {
    if (const size_t place = name.find(from); place != std::string::npos) name.replace(place, from.size(), to);
  }
  return name.substr(2);
}

std::unique_ptr<TowerWeights> read_file(const std::shared_ptr<const GgufFile>& file) {
  const std::string_view architecture = file->string("general.architecture").value_or("none");
  const std::string_view projector = file->string("clip.projector_type").value_or("none");
  if (architecture == "clip" && projector != "qwen3vl_merger") {
    fail("the vision projector \"{:.64}\" is not supported, only qwen3vl_merger", projector);
  }
  std::map<std::string, const GgufTensor*> index;
  for (const GgufTensor& tensor : file->tensors()) {
    if (tensor.name.starts_with("v.deepstack")) fail("this vision tower is Qwen3-VL's, which has DeepStack");
    if (tensor.name.starts_with("v.") || tensor.name.starts_with("mm.")) index[canonical_name(tensor.name)] = &tensor;
  }
  if (index.empty()) fail("there is no vision tower in this file");

  const std::string prefix = std::string(architecture) + ".vision.";
  const auto length = [&](const char* name) {
    const auto found = index.find(name);
    if (found == index.end()) fail("the vision tower's tensor {} is missing", name);
    return static_cast<int>(std::min<uint64_t>(found->second->shape[0], INT32_MAX));
  };
  const TowerConfig config = {
      .depth = file->integer(prefix + "block_count").value_or(0),
      .width = length("merger.norm.bias"),
      .head_count = file->integer(prefix + "attention.head_count").value_or(0),
      .feed_forward_size = length("blocks.0.mlp.linear_fc1.bias"),
      .output_size = length("merger.linear_fc2.bias"),
      .epsilon = static_cast<float>(file->number(prefix + "attention.layer_norm_epsilon").value_or(1e-6))};

  auto tower = read_tower(config, [&](const std::string& name, int outputs, int inputs) -> std::optional<Matrix> {
    const auto found = index.find(name);
    if (found == index.end()) return std::nullopt;
    const GgufTensor& tensor = *found->second;
    const uint64_t count = std::reduce(tensor.shape.begin(), tensor.shape.end(), uint64_t{1}, std::multiplies());
    const uint64_t row = name.starts_with("patch_embed.proj.weight") ? patch_side : inputs;
    if (count != static_cast<uint64_t>(outputs) * inputs || tensor.shape[0] != row) {
      fail("tensor {} has the shape {}, but should be {} by {}", tensor.name, describe_shape(tensor.shape), inputs,
           outputs);
    }
    return Matrix{name, tensor.type, outputs, inputs, tensor.bytes};
  });
  tower->origin = file->file().path().filename();
  tower->fingerprint = file->file().identity();
  tower->storage.push_back(file);
  return tower;
}

std::string letters_and_digits(std::string text) {
  std::erase_if(text, [](unsigned char letter) { return std::isalnum(letter) == 0; });
  return text;
}

}  // namespace

std::unique_ptr<TowerWeights> open_gguf_tower(const fs::path& path) {
  return reading(path, [&] { return read_file(std::make_shared<GgufFile>(path)); });
}

std::vector<std::string> rank_tower_files(const std::vector<std::string>& paths, const std::string& model,
                                          bool is_one_model) {
  const std::string model_name = letters_and_digits(lower_case(model_file_stem(model)));
  std::multimap<std::pair<int, int>, std::string> ranked;
  for (const std::string& path : paths) {
    std::string name = lower_case(model_file_stem(path));
    const auto cut = [&name](std::string_view word) {
      const size_t place = name.rfind(word);
      if (place != std::string::npos) name.erase(place, word.size());
      return place != std::string::npos;
    };
    if (!lower_case(path).ends_with(".gguf") || name.starts_with(".") || !cut("mmproj")) continue;
    const int precision = cut("bf16") ? 1 : cut("f16") || cut("fp16") ? 0 : cut("f32") ? 2 : cut("q8_0") ? 3 : 4;
    name = letters_and_digits(name);
    const int kinship = name.empty() || name == "model" ? 1 : model_name.find(name) != std::string::npos ? 0 : 2;
    if (kinship < 2 || is_one_model) ranked.emplace(std::pair(kinship, precision), path);
  }
  std::vector<std::string> best_first;
  for (const auto& [rank, path] : ranked) best_first.push_back(path);
  return best_first;
}

std::unique_ptr<TowerWeights> find_tower_beside(const fs::path& model, int hidden_size) {
  std::vector<std::string> paths;
  const auto list = [&paths](const fs::path& folder) {
    std::error_code unreadable;
    for (const fs::directory_entry& entry : fs::directory_iterator(folder, unreadable)) paths.push_back(entry.path());
  };
  fs::path folder = fs::absolute(model).parent_path();
  list(folder);
  // Repositories keep a split model in a folder named after its quant.
  if (model_file_stem(model).ends_with("-" + folder.filename().string())) list(folder = folder.parent_path());
  std::ranges::sort(paths);
  const bool is_one_model =
      folder.parent_path().filename() == "snapshots" || std::ranges::count_if(paths, is_gguf_model_name) == 1;

  std::string first_fault;
  for (const std::string& path : rank_tower_files(paths, model, is_one_model)) {
    try {
      std::unique_ptr<TowerWeights> tower = open_gguf_tower(path);
      if (tower->config.output_size == hidden_size) return tower;
    } catch (const Error& error) {
      if (first_fault.empty()) first_fault = error.what();
    }
  }
  if (!first_fault.empty()) throw Error(first_fault);
  return nullptr;
}

}  // namespace pergola

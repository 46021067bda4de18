#include "convert/metadata.h"

#include <fmt/format.h>

#include <cmath>
#include <nlohmann/json.hpp>
#include <numeric>
#include <set>

#include "core/error.h"
#include "core/file.h"
#include "core/strings.h"

namespace pergola::convert {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::ordered_json;
// Keeps its keys sorted, where the other would search through a mixture's hundred thousand.
using LargeJson = nlohmann::json;

constexpr const char* image_processor = "Qwen2VLImageProcessorFast";

// Null if there is no such file.
Json read_object(const fs::path& path) {
  if (!fs::exists(path)) return nullptr;
  Json json = Json::parse(MappedFile(path).text(), nullptr, false);
  if (!json.is_object()) fail("{} is not a JSON object", path.string());
  return json;
}

struct MendedFiles {
  explicit MendedFiles(const Source& source)
      : config(read_object(source.folder() / "config.json")),
        preprocessor(read_object(source.folder() / "preprocessor_config.json")) {
    Json& text = config.contains("text_config") ? config["text_config"] : config;
    if (!source.has_mtp() && text.contains("mtp_num_hidden_layers") && text["mtp_num_hidden_layers"] != 0) {
      text["mtp_num_hidden_layers"] = 0;
      mends.emplace_back("config.json declares an MTP head that the weights lack; the output declares none");
    }
    if (preprocessor.is_null()) {
      const Json processor = read_object(source.folder() / "processor_config.json");
      if (!processor.contains("image_processor") || !processor["image_processor"].is_object()) return;
      preprocessor = processor["image_processor"];
      mends.emplace_back("preprocessor_config.json is missing; the output has one from processor_config.json");
    }
    if (Json& type = preprocessor["image_processor_type"]; type != image_processor) {
      mends.push_back(fmt::format("the image processor is named {}; the output names it \"{}\", as ExLlamaV3 expects",
                                  type.dump(), image_processor));
      type = image_processor;
    }
  }

  Json config, preprocessor;
  std::vector<std::string> mends;
};

template <typename Result>
Result bits_of(int rate) {
  return rate % 2 == 0 ? Result(rate / 2) : Result(rate / 2.0);
}

Json describe_quantization(const Source& source, const OutputDescription& description) {
  // ExLlamaV3 reads `version` as the release whose format this is.
  Json json = {{"quant_method", "exl3"},
               {"version", "1.7.4"},
               {"bits", std::round(100 * description.bits) / 100},
               {"head_bits", bits_of<Json>(description.fixed.head)},
               {"calibration", {{"rows", description.calibration_rows}, {"cols", description.calibration_length}}},
               {"out_scales", "always"},
               {"codebook", "mul1"}};
  if (source.has_vision() && description.fixed.vision != unquantized_rate) {
    json["vision_bits"] = bits_of<Json>(description.fixed.vision);
  }
  if (source.has_mtp()) json["mtp_bits"] = bits_of<Json>(description.fixed.mtp);
  json["converter"] = "pergola";
  return json;
}

uint64_t byte_count(const Safetensor& tensor) {
  return std::accumulate(tensor.shape.begin(), tensor.shape.end(), uint64_t{tensor.dtype.ends_with("32") ? 4U : 2U},
                         std::multiplies());
}

// Lists a tensor of the text model under its leaf module.
void describe_storage(const Safetensor& tensor, LargeJson& storage) {
  static const std::map<std::string, std::string> torch_types = {
      {"BF16", "bfloat16"}, {"F16", "float16"}, {"F32", "float32"}, {"I16", "int16"}, {"I32", "int32"}};
  const std::string stem = tensor.name.substr(0, tensor.name.rfind('.'));
  if (stem.starts_with("mtp.") || stem.starts_with(vision_prefix) || stem.ends_with(".linear_attn") ||
      stem.ends_with(".conv1d")) {
    return;
  }
  LargeJson& entry = storage[stem];
  entry["stored_tensors"][tensor.name] = {
      {"shape", tensor.shape}, {"n_bytes", byte_count(tensor)}, {"dtype", "torch." + torch_types.at(tensor.dtype)}};
  if (!tensor.name.ends_with(".trellis")) return;
  entry["quant_format"] = "exl3";
  entry["bits_per_weight"] = bits_of<LargeJson>(static_cast<int>(tensor.shape.back() / 8));
  entry["mul1_multiplier"] = codebook_hash(Codebook::mul1).multiplier;
}

bool is_copied(const fs::path& path) {
  static const std::set<std::string> weights = {".safetensors", ".bin",  ".pt",   ".pth",
                                                ".ckpt",        ".gguf", ".onnx", ".h5"};
  const std::string name = path.filename();
  return fs::is_regular_file(path) && !name.starts_with(".") && !name.ends_with(".index.json") &&
         !weights.contains(lower_case(path.extension().string()));
}

}  // namespace

std::vector<std::string> list_mends(const Source& source) { return MendedFiles(source).mends; }

void write_metadata(const Source& source, const OutputDescription& description,
                    const std::map<std::string, std::vector<Safetensor>>& shards, const fs::path& folder) {
  for (const fs::path& path : fs::directory_iterator(source.folder())) {
    if (is_copied(path)) replace_file(folder / path.filename(), MappedFile(path).text());
  }
  MendedFiles files(source);
  if (!files.preprocessor.is_null()) replace_file(folder / "preprocessor_config.json", files.preprocessor.dump(4));
  files.config["tie_word_embeddings"] = false;
  files.config["quantization_config"] = describe_quantization(source, description);
  replace_file(folder / "config.json", files.config.dump(4));

  LargeJson quantization = LargeJson::parse(files.config["quantization_config"].dump());
  LargeJson index;
  uint64_t total_bytes = 0;
  for (const auto& [name, tensors] : shards) {
    for (const Safetensor& tensor : tensors) {
      describe_storage(tensor, quantization["tensor_storage"]);
      index["weight_map"][tensor.name] = name;
      total_bytes += byte_count(tensor);
    }
  }
  index["metadata"]["total_size"] = total_bytes;
  replace_file(folder / "quantization_config.json", quantization.dump(4));
  if (shards.size() > 1) replace_file(folder / "model.safetensors.index.json", index.dump(4));
}

}  // namespace pergola::convert

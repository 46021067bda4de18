// The tiny model's folder, with the files that the input names replaced by its values. Of the weights' file, that is
// the header.
// Words: src/formats/folder.cpp src/formats/folder_json.cpp
#include <nlohmann/json.hpp>

#include "driver/fuzzer.h"
#include "formats/helpers.h"
#include "formats/scalars.h"
#include "formats/tower.h"
#include "safetensors_header.h"
#include "text/tokenizer.h"

namespace pergola::testing {
namespace {

using Json = nlohmann::ordered_json;

const std::filesystem::path folder = "model";
constexpr const char* weights_name = "model.safetensors";
constexpr size_t header_room = 1 << 16;

// Short, so that changes fall on the structure.
constexpr const char* tokenizer_text = R"({"added_tokens": [{"id": 3, "content": "<|im_end|>", "special": true}],
  "model": {"type": "BPE", "vocab": {"a": 0, "b": 1, "ab": 2}, "merges": [["a", "b"], "a b"]}})";

// Writes the weights once, far enough in to leave room for any header.
Json prepare_folder() {
  const std::string weights = read_file(source_path("models/tiny") / weights_name);
  const auto header_bytes = load_unaligned<uint64_t>(weights.data());
  std::filesystem::create_directory(folder);
  write_file(folder / weights_name, std::string(8 + header_room, ' ') + weights.substr(8 + header_bytes));
  Json files = {{weights_name, Json::parse(weights.substr(8, header_bytes))},
                {"tokenizer.json", Json::parse(tokenizer_text)}};
  for (const char* name : {"config.json", "tokenizer_config.json", "generation_config.json"}) {
    files[name] = Json::parse(read_file(source_path("models/tiny") / name));
  }
  return files;
}

const Json& sound_files() {
  static const Json files = prepare_folder();
  return files;
}

void replace(const std::string& name, const Json& contents) {
  static std::map<std::string, const Json*> written;
  if (std::exchange(written[name], &contents) == &contents && &contents == &sound_files()[name]) return;
  const std::string text = contents.dump();
  if (name != weights_name) return write_file(folder / name, text);
  if (text.size() > header_room) fail("the header has no room");
  File(folder / name, O_WRONLY).write(with_length(text + std::string(header_room - text.size(), ' ')));
}

}  // namespace

std::vector<std::string> seeds() {
  std::vector<std::string> inputs;
  for (const auto& [name, contents] : sound_files().items()) inputs.push_back(Json{{name, contents}}.dump());
  return inputs;
}

void try_input(std::string_view input) {
  const Json files = Json::parse(input, nullptr, false);
  if (!files.is_object()) return;
  for (const auto& [name, sound] : sound_files().items()) replace(name, files.contains(name) ? files[name] : sound);
  const auto model = open_checkpoint(folder);
  Tokenizer(model->read_text_assets().vocabulary).encode("ab<think>ba<|im_end|>");
  if (!files.contains(weights_name) && !files.contains("config.json")) return;
  read_every_tensor(*model);
  model->find_tower();
}

}  // namespace pergola::testing

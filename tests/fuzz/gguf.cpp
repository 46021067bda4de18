// A GGUF file's header, with zeros for weights.
// Words: src/formats/gguf.cpp src/formats/names.cpp
#include "driver/fuzzer.h"
#include "formats/helpers.h"
#include "gguf_writer.h"
#include "text/tokenizer.h"

namespace pergola::testing {
namespace {

constexpr const char* path = "model.gguf";

std::string header_of(const std::string& model) {
  const auto checkpoint = open_checkpoint(model);
  GgufContents contents = to_gguf(*checkpoint);
  contents.set_strings("tokenizer.ggml.tokens", {"a", "b", "ab", "<|im_end|>", "<think>", "[PAD]"});
  contents.set_strings("tokenizer.ggml.merges", {"a b"});
  contents.set_integers("tokenizer.ggml.token_type", {1, 1, 1, 3, 4, 5});
  contents.set_string("tokenizer.chat_template", "x");
  contents.write(path);
  const std::string file = read_file(path);
  return file.substr(0, file.find(contents.tensors.rbegin()->first) + 96);
}

}  // namespace

std::vector<std::string> seeds() {
  return {header_of("synthetic:tiny:q4_k_m:layers=1"), header_of("synthetic:tiny-moe:q4_0:layers=2")};
}

void try_input(std::string_view input) {
  write_file(path, input);
  // Short inputs stay cut off.
  if (input.size() > 1024) std::filesystem::resize_file(path, 8 << 20);
  const auto model = open_checkpoint(path);
  read_every_tensor(*model);
  Tokenizer(model->read_text_assets().vocabulary).encode("ab<think>ba<|im_end|>");
}

}  // namespace pergola::testing

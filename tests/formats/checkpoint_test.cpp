#include "core/scratch_folder.h"
#include "folder_writer.h"
#include "formats/folder_json.h"
#include "formats/hub.h"
#include "formats/names.h"
#include "formats/safetensors.h"
#include "formats/scalars.h"
#include "gguf_writer.h"
#include "helpers.h"

namespace pergola::testing {
namespace {

namespace fs = std::filesystem;

TEST(Fixtures, EveryConvertersOutputDecodesToItsSource) {
  SKIP_UNLESS_PRESENT(shared_path("fixtures"));
  // A tensor that is misplaced or wrongly decoded has an error of 1 or more.
  const std::tuple<std::string, double, bool> cases[] = {
      {"dense-exl3-4.0-mul1", 0.2, true},      {"dense-exl3-3.5-mcg", 0.4, true},
      {"dense-exl3-3.5-half", 0.3, true},      {"dense-exl3-2.5-mul1", 0.7, true},
      {"moe-exl3-4.0-mul1", 0.2, true},        {"gguf/dense-Q4_K_M.gguf", 0.1, true},
      {"gguf/moe-IQ4_XS.gguf", 0.1, true},     {"gguf/dense-every-type.gguf", 0.7, false},
      {"gguf/mtp-dense-Q8_0.gguf", 0.01, true}};
  for (const auto& [name, tolerance, has_mtp] : cases) {
    SCOPED_TRACE(name);
    const bool is_moe = name.find("moe") != std::string::npos;
    const auto source = open_checkpoint(shared_path(is_moe ? "fixtures/moe-bf16" : "fixtures/dense-bf16"));
    const auto converted = open_checkpoint(shared_path("fixtures") / name);
    EXPECT_EQ(sizes_of(converted->config()), sizes_of(source->config()));
    EXPECT_EQ(converted->contains("mtp.fc"), has_mtp);
    EXPECT_EQ(converted->contains("lm_head"), !name.starts_with("gguf/mtp"));
    EXPECT_NE(converted->fingerprint(), source->fingerprint());
    expect_same_weights(*converted, *source, tolerance);
    expect_same_text(converted->read_text_assets(), source->read_text_assets());
  }
  EXPECT_THAT(refusal_to_open(shared_path("fixtures/gguf/mmproj-dense-F16.gguf")), HasSubstr("vision tower"));
}

TEST(SmolLm2, OpensAsAPlainLlama) {
  HubOptions options = HubOptions::from_environment();
  options.offline = true;
  std::string folder;
  if (refusal([&] { folder = resolve_model("HuggingFaceTB/SmolLM2-135M-Instruct", options); }) != "no error") {
    GTEST_SKIP() << "SmolLM2-135M-Instruct has not been pulled";
  }
  const auto model = open_checkpoint(folder);
  EXPECT_EQ(model->name(), "SmolLM2-135M-Instruct");
  EXPECT_EQ(model->config().layers, std::vector(30, Mixer::attention));
  EXPECT_EQ(model->config().attention.rotary.dimensions, 64);
  EXPECT_FALSE(model->contains("layers.0.self_attn.q_norm"));
  EXPECT_EQ(model->matrix("lm_head").name, "embed_tokens");
  EXPECT_EQ(model->vector("norm"), SafetensorsFile(folder + "/model.safetensors").floats("model.norm.weight"));
  const TextAssets assets = model->read_text_assets();
  EXPECT_EQ(assets.vocabulary.split, Vocabulary::Split::smollm);
  EXPECT_THAT(assets.stop_tokens, ElementsAre(2, 0));
}

TEST(Synthetic, ShapesEqualThePublishedConfigs) {
  SKIP_UNLESS_PRESENT(shared_path("models"));
  for (const std::string shape : {"0.8B", "2B", "4B", "9B", "27B", "35B-A3B", "122B-A10B"}) {
    const FolderConfig published =
        read_folder_config(MappedFile(shared_path("models/Qwen3.5-" + shape) / "config.json"));
    const auto synthetic = open_checkpoint("synthetic:" + shape + ":bf16");
    EXPECT_EQ(sizes_of(synthetic->config()), sizes_of(published.model)) << shape;
    EXPECT_EQ(synthetic->matrix("lm_head").name == "embed_tokens", published.tied_embeddings) << shape;
  }
}

TEST(Synthetic, RecipesChooseTheirTypes) {
  for (const auto& [weights, bits] :
       {std::pair{"4", 4.0}, {"3.5", 3.5}, {"3.5-mcg", 3.5}, {"4.25", 4.25}, {"8-3inst", 8.0}}) {
    const auto model = open_checkpoint(std::string("synthetic:27b:exl3-") + weights);
    int half_bits = 0;
    for (int layer = 0; layer < 64; ++layer)
      half_bits += model->matrix("layers." + std::to_string(layer) + ".mlp.up_proj").half_bits;
    EXPECT_EQ(half_bits, 128 * bits) << weights;
    EXPECT_EQ(model->matrix("lm_head").half_bits, 12);
  }
  const auto model = open_checkpoint("Synthetic:9B:Q4_K_M:layers=2");
  EXPECT_EQ(model->matrix("layers.0.mlp.down_proj").type, TensorType::q4_k);
  EXPECT_EQ(model->matrix("layers.1.mlp.down_proj").type, TensorType::q6_k);
  const TextAssets assets = model->read_text_assets();
  EXPECT_EQ(assets.vocabulary.tokens.size(), 248077);
  EXPECT_EQ(assets.vocabulary.tokens[220], "Ġ");
  EXPECT_EQ(assets.vocabulary.tokens[248069], "</think>");
  EXPECT_THAT(assets.stop_tokens, ElementsAre(248046, 248044));
  EXPECT_THAT(refusal_to_open("synthetic:7b:f16"), HasSubstr("SHAPE must"));
  EXPECT_THAT(refusal_to_open("synthetic:9b"), HasSubstr("WEIGHTS must"));
  EXPECT_THAT(refusal_to_open("synthetic:9b:exl3-9"), HasSubstr("from 1 to 8"));
  EXPECT_THAT(refusal_to_open("synthetic:9b:f16:layers=0"), HasSubstr("layer count is 0"));
}

TEST(Synthetic, ComesBackFromDiskInEveryFormat) {
  for (const std::string name :
       {"tiny:exl3-3.5-mcg", "tiny-moe:exl3-2.5", "tiny-moe:bf16", "tiny:q4_k_m", "tiny-moe:iq2_s"}) {
    SCOPED_TRACE(name);
    const ScratchFolder scratch;
    const auto model = open_checkpoint("synthetic:" + name + ":layers=2");
    if (model->config().delta.tiled_heads) {
      to_gguf(*model).write(scratch.path() / "model.gguf");
    } else {
      write_folder(*model, scratch.path());
    }
    const auto written = open_checkpoint(scratch.path());
    EXPECT_EQ(sizes_of(written->config()), sizes_of(model->config()));
    expect_same_weights(*written, *model);
    expect_same_text(written->read_text_assets(), model->read_text_assets());
  }
}

// A copy of the tiny model to edit.
class Folder : public ::testing::Test {
 protected:
  Folder() { fs::copy(source_path("models/tiny"), path()); }

  fs::path path(const std::string& name = "") const { return scratch_.path() / name; }

  void edit(const std::string& name, const std::string& from, const std::string& to) const {
    std::string text = read_file(path(name));
    ASSERT_THAT(text, HasSubstr(from));
    write_file(path(name), text.replace(text.find(from), from.size(), to));
  }

  // Writes the original's tensors to `name`, each as `change` leaves it; one left without a name is dropped.
  void rewrite(const std::string& name, const std::function<void(Safetensor&)>& change) const {
    SafetensorsWriter writer;
    const SafetensorsFile file(source_path("models/tiny/model.safetensors"));
    for (Safetensor tensor : file.tensors()) {
      change(tensor);
      if (!tensor.name.empty()) writer.add(tensor.name, tensor.dtype, tensor.shape, tensor.bytes);
    }
    writer.write(path(name));
  }

  ScratchFolder scratch_;
  std::unique_ptr<Checkpoint> original_ = open_checkpoint(source_path("models/tiny"));
};

TEST_F(Folder, DescribesTheTinyModel) {
  EXPECT_EQ(original_->name(), "tiny");
  EXPECT_EQ(original_->description(), "EXL3 3.5 bpw mul1");
  EXPECT_EQ(original_->matrix("embed_tokens").type, TensorType::exl3_embedding);
  const TextAssets assets = original_->read_text_assets();
  EXPECT_EQ(assets.vocabulary.tokens.size(), 2013);
  EXPECT_THAT(assets.stop_tokens, ElementsAre(2002, 2000));
  EXPECT_EQ(assets.sampling.top_k, 20);
  EXPECT_EQ(assets.chat_template, read_file(source_path("src/formats/chat_template.jinja")));
}

TEST_F(Folder, ReadsShardsAndNamesAMissingOne) {
  fs::remove(path("model.safetensors"));
  rewrite("model-00001-of-00002.safetensors",
          [](Safetensor& tensor) { tensor.name.erase(0, tensor.name.size() % 2 * 999); });
  EXPECT_THAT(refusal_to_open(path()), HasSubstr("model-00002-of-00002.safetensors is missing"));
  rewrite("model-00002-of-00002.safetensors",
          [](Safetensor& tensor) { tensor.name.erase(0, ~tensor.name.size() % 2 * 999); });
  expect_same_weights(*open_checkpoint(path()), *original_);
}

TEST_F(Folder, LoadsWithoutTheDeclaredMtpHead) {
  rewrite("model.safetensors", [](Safetensor& tensor) {
    if (tensor.name.starts_with("mtp.")) tensor.name.clear();
  });
  EXPECT_FALSE(open_checkpoint(path())->contains("mtp.fc"));
}

TEST_F(Folder, ReadsPackedSignsAndTheUnmarkedCodebook) {
  const std::vector<uint16_t> signs(16, 0x0102);
  rewrite("model.safetensors", [&](Safetensor& tensor) {
    if (tensor.name == "lm_head.suh") tensor = {"lm_head.su", "I16", {16}, std::as_bytes(std::span(signs))};
    if (tensor.name == "lm_head.mul1") tensor.name.clear();
  });
  const auto model = open_checkpoint(path());
  const Matrix head = model->matrix("lm_head");
  EXPECT_EQ(head.codebook, Codebook::three_instruction);
  ASSERT_EQ(head.input_scales.size(), 256);
  for (int index = 0; index < 256; ++index)
    EXPECT_EQ(head.input_scales[index], index % 16 == 1 || index % 16 == 8 ? -1 : 1);
}

TEST_F(Folder, TrimsAPaddedPlainMatrix) {
  std::vector<std::byte> padded;
  rewrite("model.safetensors", [&](Safetensor& tensor) {
    if (!tensor.name.ends_with("layers.0.linear_attn.in_proj_a.weight")) return;
    padded.assign(tensor.bytes.begin(), tensor.bytes.end());
    padded.resize(size_t{128} * 256 * 2);
    tensor = {tensor.name, "F16", {128, 256}, padded};
  });
  EXPECT_EQ(open_checkpoint(path())->vector("layers.0.linear_attn.in_proj_a"),
            original_->vector("layers.0.linear_attn.in_proj_a"));
}

TEST_F(Folder, RefusesBrokenExl3ByName) {
  const std::tuple<std::string, std::string, std::string> renames[] = {
      {"lm_head.mul1", "lm_head.mcg", "unknown codebook"},
      {"mtp.fc.mul1", "lm_head.mcg", "both the mcg and the mul1"},
      {"model.language_model.layers.0.mlp.up_proj.mul1", "", "3.5 bits a weight, which is no rate of the 3inst"},
      {"model.language_model.embed_tokens.signs", "", "embed_tokens.signs is missing"},
      {"mtp.norm.weight", "", "mtp.norm.weight is missing"}};
  for (const auto& [from, to, message] : renames) {
    rewrite("model.safetensors", [&](Safetensor& tensor) { tensor.name = tensor.name == from ? to : tensor.name; });
    EXPECT_THAT(refusal_to_open(path()), HasSubstr(message));
  }
}

TEST_F(Folder, RefusesConfigsByName) {
  const std::string config = read_file(path("config.json"));
  const std::tuple<std::string, std::string, std::string> edits[] = {
      {R"("qwen3_5")", R"("qwen3_next")", R"(config.json: the architecture "qwen3_next")"},
      {R"("exl3")", R"("awq")", "awq quantization"},
      {R"("attention_bias": false)", R"("attention_bias": true)", "attention_bias"},
      {R"("silu")", R"("gelu")", "hidden_act"},
      {R"("default")", R"("llama3")", R"(scaling of type "llama3")"},
      {R"("head_dim": 256)", R"("head_dim": 96)", "heads of size 96"},
      {R"("hidden_size": 256)", R"("hidden_size": "256")", R"("hidden_size" must be)"},
      {R"("intermediate_size": 512)", R"("intermediate_size": 1024)", "mlp.gate_proj.trellis has the shape"},
      {"}", "", "not valid JSON"}};
  for (const auto& [from, to, message] : edits) {
    edit("config.json", from, to);
    EXPECT_THAT(refusal_to_open(path()), HasSubstr(message));
    write_file(path("config.json"), config);
  }
}

TEST_F(Folder, ReadsYarn) {
  edit("config.json", R"("default")", R"("yarn", "factor": 4.0, "original_max_position_embeddings": 262144)");
  const ModelConfig config = open_checkpoint(path())->config();
  EXPECT_EQ(config.attention.rotary.yarn_factor, 4);
  EXPECT_EQ(config.attention.rotary.yarn_original_context, 262144);
  EXPECT_EQ(config.max_context, 4 * 262144);
}

TEST_F(Folder, ReadsTextAssetsAsPeopleSaveThem) {
  for (const char* name : {"config.json", "chat_template.jinja"})
    write_file(path(name), "\xEF\xBB\xBF" + read_file(path(name)));
  expect_same_text(open_checkpoint(path("model.safetensors"))->read_text_assets(), original_->read_text_assets());

  fs::remove(path("generation_config.json"));
  fs::remove(path("chat_template.jinja"));
  edit(
      "tokenizer_config.json", R"("added_tokens_decoder": {)",
      R"("chat_template": "{{ 1 }}", "added_tokens_decoder": {"2013": {"content": "<|audio_pad|>", "special": true},)");
  const TextAssets assets = open_checkpoint(path())->read_text_assets();
  EXPECT_EQ(assets.chat_template, "{{ 1 }}");
  EXPECT_EQ(assets.vocabulary.tokens.at(2013), "<|audio_pad|>");
  EXPECT_THAT(assets.stop_tokens, ElementsAre(2000, 2002));
}

TEST_F(Folder, NamesWhatIsThereInPlaceOfWeights) {
  const std::string weights = read_file(path("model.safetensors"));
  const std::pair<std::string, std::string> contents[] = {{"", "empty"},
                                                          {"version https://git-lfs.github.com/spec/v1\n", "Git LFS"},
                                                          {"<!doctype html><html>", "web page"},
                                                          {"GGUF and so on", "not a safetensors file"},
                                                          {weights.substr(0, 1000), "cut off"},
                                                          {weights.substr(0, weights.size() - 1), "cut off"}};
  for (const auto& [text, message] : contents) {
    write_file(path("model.safetensors"), text);
    EXPECT_THAT(refusal_to_open(path()), AllOf(HasSubstr("model.safetensors"), HasSubstr(message)));
  }
  EXPECT_THAT(refusal_to_open(path("tokenizer.json")), HasSubstr("not a GGUF file"));
  EXPECT_THAT(refusal_to_open(path("absent")), HasSubstr("does not exist"));
}

TEST_F(Folder, SurvivesDamage) {
  const auto header_bytes = load_unaligned<uint64_t>(read_file(path("model.safetensors")).data());
  mutate(path("model.safetensors"), 8 + header_bytes, path(), 300, false);
  mutate(path("config.json"), SIZE_MAX, path(), 200, false);
  for (const char* name : {"tokenizer.json", "tokenizer_config.json", "generation_config.json"}) {
    mutate(path(name), SIZE_MAX, path(), 40, true);
  }
}

}  // namespace
}  // namespace pergola::testing

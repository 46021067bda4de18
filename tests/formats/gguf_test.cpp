#include "core/scratch_folder.h"
#include "formats/names.h"
#include "gguf_writer.h"
#include "helpers.h"

namespace pergola::testing {
namespace {

namespace fs = std::filesystem;

class Gguf : public ::testing::Test {
 protected:
  std::string write(const std::string& name = "model.gguf") const {
    contents_.write(scratch_.path() / name);
    return scratch_.path() / name;
  }

  GgufContents::Tensor take(const std::string& name) { return contents_.tensors.extract(name).mapped(); }

  ScratchFolder scratch_;
  std::unique_ptr<Checkpoint> model_ = open_checkpoint("synthetic:tiny-moe:q4_0:layers=2");
  GgufContents contents_ = to_gguf(*model_);
};

TEST_F(Gguf, ReadsSplitFilesAndNamesAMissingPart) {
  GgufContents second;
  std::swap(second.tensors, contents_.tensors);
  for (GgufContents* part : {&contents_, &second}) {
    part->set_integer("split.no", part == &second ? 1 : 0);
    part->set_integer("split.count", 2);
    part->set_integer("split.tensors.count", static_cast<int>(second.tensors.size()));
  }
  const std::string first = write("Model-Q4_0-00001-of-00002.gguf");
  EXPECT_THAT(refusal_to_open(first), HasSubstr("Model-Q4_0-00002-of-00002.gguf is missing"));
  second.write(split_file_parts(first)[1]);
  for (const std::string& location : {split_file_parts(first)[1], scratch_.path().string()}) {
    EXPECT_EQ(open_checkpoint(location)->name(), "Model-Q4_0");
  }
  expect_same_weights(*open_checkpoint(first), *model_);
  EXPECT_THAT(refusal_to_open(write("renamed.gguf")), HasSubstr("part 1 of 2"));
}

TEST_F(Gguf, ReadsFusedExperts) {
  const auto gate = take("blk.0.ffn_gate_exps.weight");
  const auto up = take("blk.0.ffn_up_exps.weight");
  auto& fused = contents_.tensors["blk.0.ffn_gate_up_exps.weight"] = {{256, 512, 8}};
  for (int expert = 0; expert < 8; ++expert)
    fused.slices.insert(fused.slices.end(), {gate.slices[expert], up.slices[expert]});
  expect_same_weights(*open_checkpoint(write()), *model_);
}

TEST_F(Gguf, ReadsOllamasVariant) {
  contents_.set_integer("qwen35moe.block_count", 2);
  contents_.set_integer("qwen35moe.feed_forward_length", 0);
  contents_.set_integers("qwen35moe.attention.head_count_kv", {0, 1});
  contents_.values.erase("qwen35moe.nextn_predict_layers");
  contents_.values.erase("tokenizer.chat_template");
  contents_.tensors["blk.0.ssm_dt"] = take("blk.0.ssm_dt.bias");
  contents_.tensors["v.patch_embed.weight"] = {{1, 1, 2, 3}, {}, std::vector<float>(6)};
  const auto tensors = contents_.tensors;
  std::erase_if(contents_.tensors, [](const auto& entry) { return entry.first.starts_with("blk.2."); });
  visit_mtp_tensors(model_->config(), [&](const TensorSpec& spec) {
    const std::string usual = gguf_tensor_name(spec, false);
    auto tensor = tensors.at(usual);
    if (spec.expert >= 0) tensor = {{256, 256}, {tensor.slices[spec.expert]}};
    for (float& value : tensor.floats) value -= 1;
    contents_.tensors[spec.leaf.starts_with("self_attn") ? spec.scope + usual.substr(6) : spec.name() + ".weight"] =
        tensor;
  });

  const auto blob = open_checkpoint(write("sha256-0123"));
  EXPECT_EQ(blob->name(), model_->name());
  EXPECT_EQ(sizes_of(blob->config()), sizes_of(model_->config()));
  EXPECT_TRUE(blob->contains("mtp.fc"));
  expect_same_weights(*blob, *model_);
  expect_same_text(blob->read_text_assets(), model_->read_text_assets());
}

TEST_F(Gguf, FollowsAnOllamaManifest) {
  const fs::path manifest = scratch_.path() / "manifests/host/library/qwen3.5/9b";
  fs::create_directories(manifest.parent_path());
  fs::create_directory(scratch_.path() / "blobs");
  write("blobs/sha256-01");
  write_file(scratch_.path() / "blobs/sha256-02", R"({"presence_penalty": 1.5, "stop": ["x"]})");
  write_file(manifest, R"({"layers": [{"mediaType": "application/vnd.ollama.image.model", "digest": "sha256:01"},
                                      {"mediaType": "application/vnd.ollama.image.params", "digest": "sha256:02"}]})");
  EXPECT_EQ(open_checkpoint(manifest)->name(), "qwen3.5:9b");
  EXPECT_EQ(open_checkpoint(manifest)->read_text_assets().sampling.presence_penalty, 1.5F);
}

TEST_F(Gguf, ReadsSmolLm2sLlamaAndNoOther) {
  contents_.set_string("general.architecture", "llama");
  contents_.set_string("tokenizer.ggml.pre", "smollm");
  for (const std::string key : {"block_count", "attention.head_count", "attention.head_count_kv"})
    contents_.set_integer("llama." + key, 1);
  for (const std::string key : {"context_length", "embedding_length", "feed_forward_length"})
    contents_.set_integer("llama." + key, 256);
  for (const std::string name : {"attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"}) {
    contents_.tensors["blk.0." + name + ".weight"] = contents_.tensors.at("blk.1.attn_k.weight");
  }
  contents_.tensors["blk.0.ffn_norm.weight"] = take("blk.0.post_attention_norm.weight");
  const auto llama = open_checkpoint(write());
  EXPECT_TRUE(llama->config().attention.rotary.adjacent_pairs);
  EXPECT_EQ(llama->config().attention.rotary.dimensions, 256);
  EXPECT_EQ(llama->vector("layers.0.post_attention_layernorm"), model_->vector("layers.0.post_attention_layernorm"));
  EXPECT_EQ(llama->read_text_assets().vocabulary.split, Vocabulary::Split::smollm);

  contents_.set_string("tokenizer.ggml.pre", "llama-bpe");
  EXPECT_THAT(refusal_to_open(write()), HasSubstr("llama-bpe"));
  contents_.tensors["blk.0.attn_q.bias"] = take("blk.1.attn_norm.weight");
  EXPECT_THAT(refusal_to_open(write()), HasSubstr("blk.0.attn_q.bias"));
  contents_.tensors["rope_freqs.weight"] = take("blk.1.attn_q_norm.weight");
  EXPECT_THAT(refusal_to_open(write()), HasSubstr("rope_freqs"));
}

TEST_F(Gguf, RefusesByName) {
  const GgufContents whole = contents_;
  const auto expect_refusal = [&](const std::string& message) {
    EXPECT_THAT(refusal_to_open(write()), AllOf(HasSubstr("model.gguf"), HasSubstr(message)));
    contents_ = whole;
  };
  contents_.set_string("general.architecture", "gemma3");
  expect_refusal("\"gemma3\"");
  contents_.set_integer("qwen35moe.block_count", 2'000'000'000);
  expect_refusal("layer count");
  contents_.set_integer("qwen35moe.embedding_length", 512);
  expect_refusal("token_embd.weight has the shape");
  contents_.set_string("qwen35moe.expert_count", "8");
  expect_refusal("expert_count must hold numbers");
  take("blk.1.attn_k.weight");
  expect_refusal("blk.1.attn_k.weight is missing");
  contents_.tensors["token_embd.weight"].shape[1] = uint64_t{1} << 40;
  expect_refusal("token_embd.weight needs");
  contents_.tensors["blk.1.attn_k.weight"].shape[1] = 128;
  expect_refusal("blk.1.attn_k.weight takes");

  std::string bytes = read_file(write());
  bytes[bytes.find("token_embd.weight") + 17 + 4 + 16] = 40;
  write_file(scratch_.path() / "other.gguf", bytes);
  EXPECT_THAT(refusal_to_open(scratch_.path() / "other.gguf"),
              HasSubstr("token_embd.weight has the unsupported type NVFP4"));
}

TEST_F(Gguf, SurvivesDamageAndCuts) {
  // A short vocabulary, so that most of the damage falls on the structure.
  contents_.set_strings("tokenizer.ggml.tokens", {"a", "b", "ab", "<|im_end|>"});
  contents_.set_strings("tokenizer.ggml.merges", {"a b"});
  contents_.set_integers("tokenizer.ggml.token_type", {1, 1, 1, 3});
  contents_.set_string("tokenizer.chat_template", "x");
  const std::string path = write();
  mutate(path, read_file(path).find("token_embd.weight") + 49, path, 3000, true);
  for (uint64_t size = fs::file_size(path) - 1; size > 0; size -= 1 + size / 50) {
    fs::resize_file(path, size);
    ASSERT_THAT(refusal_to_open(path), HasSubstr(size < 4 ? "not a GGUF" : "cut off")) << size;
  }
}

}  // namespace
}  // namespace pergola::testing

#include <gmock/gmock.h>

#include <cmath>
#include <map>
#include <nlohmann/json.hpp>

#include "convert/block_runner.h"
#include "convert/convert.h"
#include "convert/output.h"
#include "convert/quantizer.h"
#include "convert/rig.h"
#include "convert/work_folder.h"
#include "core/error.h"
#include "core/scratch_folder.h"
#include "folder_writer.h"
#include "formats/synthetic.h"
#include "formats/tensor_list.h"
#include "support/paths.h"

namespace pergola::convert {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;
using ::testing::HasSubstr;

// Random weights, few enough to convert in a second.
class SmallModel final : public Checkpoint {
 public:
  SmallModel(std::vector<Mixer> layers, ExpertConfig experts, bool has_mtp, int head_size)
      : config_{640, 128, 128, 4096, 1e-6F, std::move(layers), {1, 1, head_size, true, {16, 1e4}}, {1, 1}, experts} {
    const TensorVisitor add = [&](const TensorSpec& spec) { specs_.emplace(spec.name(), spec); };
    visit_trunk_tensors(config_, add);
    if (has_mtp) visit_mtp_tensors(config_, add);
  }

  const ModelConfig& config() const override { return config_; }
  bool contains(std::string_view key) const override { return specs_.contains(std::string(key)); }
  Matrix matrix(std::string_view key) const override {
    const TensorSpec& spec = specs_.at(std::string(key));
    const float rms = spec.role == TensorRole::embedding ? 1 : 0.08F;
    return {.name = spec.name(),
            .type = TensorType::bf16,
            .outputs = spec.outputs,
            .inputs = spec.inputs,
            .synthetic = synthetic_blocks(TensorType::bf16, rms, std::hash<std::string_view>()(key))};
  }
  std::vector<float> vector(std::string_view key) const override {
    const TensorSpec& spec = specs_.at(std::string(key));
    return std::vector(static_cast<size_t>(spec.outputs) * spec.inputs, spec.role == TensorRole::decay ? -0.5F : 0.75F);
  }
  TextAssets read_text_assets() const override { return synthetic_text_assets(config_.vocabulary_size); }
  std::string name() const override { return "small"; }
  std::string description() const override { return "BF16"; }
  std::string fingerprint() const override { return "small"; }

 private:
  ModelConfig config_;
  std::map<std::string, TensorSpec> specs_;
};

Json read_json(const fs::path& path) { return Json::parse(MappedFile(path).text()); }

std::map<std::string, size_t> hashes_of(const fs::path& folder) {
  std::map<std::string, size_t> hashes;
  for (const fs::path& path : fs::directory_iterator(folder)) {
    hashes[path.filename()] = std::hash<std::string_view>()(MappedFile(path).text());
  }
  return hashes;
}

std::map<std::string, std::string> layout_of(const fs::path& folder) {
  std::map<std::string, std::string> layout;
  for (const fs::path& path : fs::directory_iterator(folder)) {
    if (path.extension() != ".safetensors") continue;
    const SafetensorsFile file(path);
    for (const Safetensor& tensor : file.tensors()) layout[tensor.name] = tensor.dtype + Json(tensor.shape).dump();
  }
  return layout;
}

std::vector<Token> random_bytes(size_t count = 256) {
  std::vector<Token> tokens(count);
  for (size_t index = 0; index < tokens.size(); ++index)
    tokens[index] = static_cast<Token>(random_bits(1, index) % 256);
  return tokens;
}

// Runs both models from their files, on the CPU.
double divergence_between(const fs::path& source, const fs::path& output, std::span<const Token> tokens) {
  const Device device({{DeviceKind::cpu}}, 1);
  const std::array models = {open_checkpoint(source), open_checkpoint(output)};
  const int head = block_count(models[0]->config());
  const auto token_count = static_cast<int>(models[0]->read_text_assets().vocabulary.tokens.size());
  std::vector<Stream> streams;
  for (const auto& model : models) {
    streams.emplace_back(device.arithmetic(), Home::host, *model, tokens, 64);
    for (int block = 0; block < head; ++block) BlockRunner(device, *model, block, 64).advance(streams.back());
  }
  BlockRunner source_head(device, *models[0], head, 64);
  BlockRunner output_head(device, *models[1], head, 64);
  return divergences(device.arithmetic(), source_head, streams[0], output_head, {&streams[1], 1}, 0, token_count)
      .front();
}

std::string random_text(size_t size) {
  std::string text;
  for (uint64_t index = 0; index < size; ++index) text += static_cast<char>(' ' + random_bits(3, index) % 95);
  return text;
}

struct Stopped {};

class Converting : public DeviceTest {
 protected:
  Converting() {
    options.notice = [this](const std::string& sentence) { notices += sentence + "\n"; };
  }

  // The smaller needs padding, but a GPU has no gated attention of that size.
  static int head_size() { return on_gpu() ? 128 : 64; }

  void write_source(std::vector<Mixer> layers, ExpertConfig experts = {}, bool has_mtp = false) const {
    write_folder(SmallModel(std::move(layers), experts, has_mtp, head_size()), options.source);
  }

  void add_source_tensors(const std::map<std::string, Table>& tensors) const {
    SafetensorsWriter writer;
    for (const auto& [name, grid] : tensors) {
      writer.add(name, "F32",
                 grid.rows == 1 ? std::vector<uint64_t>{grid.columns} : std::vector<uint64_t>{grid.rows, grid.columns},
                 std::as_bytes(std::span(grid.values)));
    }
    writer.write(options.source / "more.safetensors");
  }

  void expect_refusal(const std::string& cause) const {
    EXPECT_THAT([&] { convert_model(options); }, ::testing::ThrowsMessage<Error>(HasSubstr(cause)));
  }

  ScratchFolder scratch;
  ConvertOptions options{.source = scratch.path() / "source",
                         .output = scratch.path() / "output",
                         .calibration_rows = 16,
                         .calibration_length = 64,
                         .devices = {{kind()}},
                         .thread_count = 1};
  fs::path work = scratch.path() / "output.converting";
  std::string notices;
};
ON_EVERY_BACKEND(Converting);

TEST_P(Converting, AHybridWithATowerLoadsAndIsMended) {
  write_source({Mixer::delta, Mixer::attention});
  Table fused(192, 64);
  for (size_t index = 0; index < fused.values.size(); ++index)
    fused.values[index] = static_cast<float>(random_bits(2, index) % 201) / 100 - 1;
  Table bias(1, 192);
  bias[0][64] = 0.5F;
  add_source_tensors({{"model.visual.blocks.0.attn.qkv.weight", fused}, {"model.visual.blocks.0.attn.qkv.bias", bias}});
  replace_file(options.source / "preprocessor_config.json", R"({"image_processor_type": "Qwen2VLImageProcessor"})");
  const auto source_before = hashes_of(options.source);
  fs::create_directory(options.output);
  options.bits = 3.7;
  std::vector<Token> held_out(128);
  options.progress = [&](std::string_view phase, uint64_t /*done*/, uint64_t /*total*/) {
    if (phase != "Measuring") return;
    const MappedFile written(work / "calibration");
    std::ranges::copy(written.bytes().last(128 * sizeof(Token)), std::as_writable_bytes(std::span(held_out)).begin());
  };

  const ConvertResult result = convert_model(options);
  EXPECT_EQ(hashes_of(options.source), source_before);
  EXPECT_FALSE(fs::exists(work));
  EXPECT_THAT(result.bits, ::testing::AllOf(::testing::Le(3.7), ::testing::Gt(3.6)));
  EXPECT_EQ(result.byte_count, fs::file_size(options.output / "model.safetensors"));
  EXPECT_EQ(result.held_out_tokens, 128);
  EXPECT_LT(divergence_between(options.source, options.output, random_bytes()), 0.02);
  EXPECT_NEAR(result.divergence / divergence_between(options.source, options.output, held_out), 1, 0.01);

  EXPECT_THAT(notices, ::testing::AllOf(HasSubstr("MTP head"), HasSubstr("image processor")));
  EXPECT_EQ(read_json(options.output / "config.json")["mtp_num_hidden_layers"], 0);
  EXPECT_EQ(read_json(options.output / "preprocessor_config.json")["image_processor_type"],
            "Qwen2VLImageProcessorFast");

  const SafetensorsFile file(options.output / "model.safetensors");
  const std::string key = "model.visual.blocks.0.attn.k_proj";
  EXPECT_EQ(file.floats(key + ".bias").at(0), 0.5F);
  const std::vector<float> weights = decode_matrix({.type = TensorType::exl3,
                                                    .outputs = 64,
                                                    .inputs = 64,
                                                    .bytes = file.at(key + ".trellis").bytes,
                                                    .half_bits = 12,
                                                    .input_scales = file.floats(key + ".suh"),
                                                    .output_scales = file.floats(key + ".svh")});
  EXPECT_THAT(weights, ::testing::Pointwise(::testing::FloatNear(0.05F), std::vector(fused[64], fused[128])));

  options.source = options.output;
  options.output = scratch.path() / "again";
  expect_refusal("already quantized");
}

TEST_P(Converting, ExpertsAndTheDraftHeadFromTheUsersText) {
  write_source({Mixer::attention}, {2, 1, 128, 128}, true);
  options.calibration_text = random_text(2000);
  options.fixed = {.head = unquantized_rate, .mtp = 7};
  convert_model(options);
  EXPECT_LT(divergence_between(options.source, options.output, random_bytes()), 0.02);
  const auto output = open_checkpoint(options.output);
  EXPECT_EQ(output->matrix("lm_head").type, TensorType::f16);
  EXPECT_EQ(output->matrix("mtp.layers.0.mlp.experts.1.down_proj").half_bits, 7);
  EXPECT_EQ(output->matrix("layers.0.mlp.experts.0.gate_proj").half_bits,
            output->matrix("layers.0.mlp.experts.1.up_proj").half_bits);
  EXPECT_EQ(read_json(options.output / "config.json")["quantization_config"]["mtp_bits"], 3.5);
  EXPECT_EQ(notices, "converting on " + device().name() + "\n");
}

TEST_P(Converting, StoppedAnywhereItResumesToTheSameBytes) {
  write_source({Mixer::delta});
  options.calibration_rows = 32;
  options.calibration_length = 16;
  options.checkpoint_seconds = 0;
  convert_model(options);
  const auto unbroken = hashes_of(options.output);
  fs::remove_all(options.output);

  const std::vector<std::pair<std::string, double>> stops = {
      {"Writing calibration", 0.7}, {"Measuring", 0.1}, {"Measuring", 1}, {"Quantizing", 0.5}, {"Quantizing", 0.9}};
  for (const auto& stop : stops) {
    options.progress = [&](std::string_view phase, uint64_t done, uint64_t total) {
      if (phase == stop.first && static_cast<double>(done) >= stop.second * static_cast<double>(total)) throw Stopped();
    };
    EXPECT_THROW(convert_model(options), Stopped);
    EXPECT_FALSE(fs::exists(options.output));
    replace_file(work / "quantizing.1.incomplete", "what a kill leaves");
  }
  options.bits = 3;
  expect_refusal("other options");

  options.bits = 4;
  options.thread_count = 2;
  std::optional<uint64_t> first_done;
  options.progress = [&](std::string_view, uint64_t done, uint64_t) { first_done = first_done.value_or(done); };
  convert_model(options);
  EXPECT_GT(first_done, 0);
  EXPECT_THAT(notices, HasSubstr("resuming"));
  EXPECT_EQ(hashes_of(options.output), unbroken);
}

// Rows of this length take a GPU's kernels for long prompts, which sort rows by expert in no fixed order.
TEST_P(Converting, ASmallCardGivesTheSameBytesAndTheCpuTheSameQuality) {
  write_source({Mixer::delta, Mixer::attention}, {4, 2, 128, 128});
  options.calibration_text = random_text(8000);
  options.calibration_length = 100;
  convert_model(options);
  const auto roomy = hashes_of(options.output);
  const double divergence = divergence_between(options.source, options.output, random_bytes(2048));

  options.output = scratch.path() / "small";
  options.devices[0].cap_bytes = size_t{1} << 30;
  convert_model(options);
  EXPECT_EQ(hashes_of(options.output), roomy);
  if (!on_gpu()) return;

  options.output = scratch.path() / "cpu";
  options.devices = {{DeviceKind::cpu}};
  convert_model(options);
  EXPECT_NEAR(divergence / divergence_between(options.source, options.output, random_bytes(2048)), 1, 0.15);

  options.output = scratch.path() / "too-small";
  options.devices = {{.kind = kind(), .cap_bytes = 1 << 20}};
  expect_refusal("--devices cpu");
}

TEST_P(Converting, AWatcherSeesWhatEndsEachBlock) {
  const Device reference({{DeviceKind::cpu}}, 1);
  for (const ExpertConfig& experts : {ExpertConfig{}, ExpertConfig{4, 4, 128, 256}}) {
    const SmallModel model({Mixer::delta, Mixer::attention}, experts, false, head_size());
    for (const int length : {5, 200}) {
      for (int block = 0; block < 4; ++block) {
        const auto seen_on = [&](const Device& device, int row_length) {
          std::map<int, std::vector<float>> seen;
          const Stream stream(device.arithmetic(), Home::device, model, random_bytes(length), length);
          BlockRunner(device, model, block, row_length)
              .run(stream.row(0), [&](int expert, const float* inputs, size_t stride, int count) {
                const size_t width = block == 2 ? head_size() : expert == 4 ? 256 : 128;
                seen[expert] = to_host(device.arithmetic(), {inputs, static_cast<size_t>(count), width, stride});
              });
          return seen;
        };
        const auto expected = seen_on(reference, length);
        auto actual = seen_on(device(), 256);
        ASSERT_EQ(actual.size(), is_mixer(block) ? 1 : experts.count + 1);
        for (const auto& [expert, values] : expected) {
          std::vector<float>& errors = actual.at(expert);
          ASSERT_EQ(errors.size(), values.size());
          add_scaled(-1, values.data(), values.size(), errors.data());
          EXPECT_LT(dot(errors, errors), 1e-3 * dot(values, values)) << length << " " << block << " " << expert;
        }
      }
    }
  }
}

TEST_P(Converting, TheWorkOfAnotherReleaseIsStartedAgain) {
  const std::string job = "a job\n";
  fs::create_directory(work);
  replace_file(work / "job", "pergola convert, work folder 1\n" + job);
  replace_file(work / "quantizing", "old");
  EXPECT_THAT([&] { WorkFolder(options.output, "another job\n"); }, ::testing::Throws<Error>());
  const WorkFolder folder(options.output, job);
  EXPECT_TRUE(folder.is_restarted() && !folder.is_resumed());
  EXPECT_FALSE(fs::exists(work / "quantizing"));
}

TEST_P(Converting, RefusalsNameTheirCauseAndTouchNothing) {
  write_source({Mixer::attention});
  fs::create_directory(options.output);
  replace_file(options.output / "notes.txt", "mine");
  expect_refusal("is not empty");
  fs::rename(options.output, work);
  expect_refusal("is in the way");
  EXPECT_EQ(MappedFile(work / "notes.txt").text(), "mine");
  fs::remove_all(work);
  {
    const WorkFolder other(options.output, "");
    expect_refusal("another conversion is using");
  }
  options.calibration_text = "Too short.";
  expect_refusal("needs 512");

  Table broken(1, 8);
  broken[0][5] = NAN;
  add_source_tensors({{"model.visual.merger.norm.weight", broken}});
  expect_refusal("model.visual.merger.norm.weight holds nan, which is not finite");
  options.output = options.source / "inside/";
  expect_refusal("in the source's folder");
}

// Takes the quantized matrices of ExLlamaV3's own folder, so that nothing need be searched for.
TEST_P(Converting, TheFolderIsLaidOutAsExLlamaV3sIs) {
  for (const auto& [original, converted] :
       {std::pair("dense-bf16", "dense-exl3-3.5-half"), {"moe-bf16", "moe-exl3-4.0-mul1"}}) {
    const fs::path theirs = testing::shared_path("fixtures") / converted;
    SKIP_UNLESS_PRESENT(theirs);
    const Source source(testing::shared_path("fixtures") / original);
    const auto quantized = open_checkpoint(theirs);
    std::map<std::string, std::string> expected = layout_of(theirs);
    SafetensorsWriter writer;
    const TensorVisitor add = [&](const TensorSpec& spec) {
      if (spec.role != TensorRole::projection && spec.role != TensorRole::head) return;
      add_quantized(writer, source, quantized->matrix(spec.name()));
    };
    visit_trunk_tensors(source.model().config(), add);
    visit_mtp_tensors(source.model().config(), add);
    std::vector<OwnedMatrix> tower;
    for (const Matrix& matrix : source.vision_matrices()) {
      if (!expected.contains(matrix.name + ".trellis")) continue;
      tower.emplace_back(quantized_shape(matrix, 12)).matrix.bias = matrix.bias;
      add_quantized(writer, source, tower.back().matrix);
    }
    const fs::path part = scratch.path() / "part";
    writer.write(part);
    const fs::path ours = scratch.path() / converted;
    fs::create_directory(ours);
    const double bits = tower.empty() ? 4 : 3.5;
    assemble(source, {&part, 1}, {bits, {}, 100, 2048, 4 << 20}, ours);

    // One of theirs has a quantized embedding.
    const auto is_embedding = [](const auto& entry) { return entry.first.find("embed_tokens") != std::string::npos; };
    std::map<std::string, std::string> actual = layout_of(ours);
    EXPECT_EQ(read_json(ours / "model.safetensors.index.json")["weight_map"].size(), actual.size());
    std::erase_if(expected, is_embedding);
    std::erase_if(actual, is_embedding);
    EXPECT_EQ(actual, expected);
    EXPECT_EQ(decode_matrix(open_checkpoint(ours)->matrix("layers.0.linear_attn.in_proj_a")),
              decode_matrix(quantized->matrix("layers.0.linear_attn.in_proj_a")));

    const auto expect_alike = [&](const char* name, const Json::json_pointer& place) {
      for (const Json& change : Json::diff(read_json(theirs / name)[place], read_json(ours / name)[place])) {
        EXPECT_THAT(change["path"].get<std::string>(),
                    ::testing::ContainsRegex("/(converter|out_scales)$|embed_tokens"));
      }
    };
    // The mixture is from an older release, whose config differs.
    expect_alike("quantization_config.json", Json::json_pointer(tower.empty() ? "/tensor_storage" : ""));
    if (!tower.empty()) expect_alike("config.json", Json::json_pointer());
  }
}

}  // namespace
}  // namespace pergola::convert

#include "convert/source.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "core/numeric.h"
#include "core/thread_pool.h"
#include "formats/blocks.h"

namespace pergola::convert {
namespace {

namespace fs = std::filesystem;

std::optional<TensorType> float_type(const Safetensor& tensor) { return find_block_type(tensor.dtype); }

TensorType required_float_type(const Safetensor& tensor) {
  const std::optional<TensorType> type = float_type(tensor);
  if (!type) fail("tensor {} holds {}: only BF16, F16 and F32 can be converted", tensor.name, tensor.dtype);
  return *type;
}

bool is_vision_linear(const Safetensor& tensor) {
  return tensor.name.starts_with(vision_prefix) && tensor.name.ends_with(".weight") && tensor.shape.size() == 2 &&
         !tensor.name.ends_with("pos_embed.weight");
}

}  // namespace

std::vector<float> float_values(const Safetensor& tensor) {
  const TensorType type = required_float_type(tensor);
  std::vector<float> values(tensor.bytes.size() / block_geometry(type).bytes);
  decode_blocks(type, tensor.bytes.data(), values);
  return values;
}

Source::Source(const fs::path& folder) : folder_(folder), model_(open_checkpoint(folder)) {
  if (fs::is_directory(folder)) {
    for (const fs::path& path : fs::directory_iterator(folder)) {
      if (path.extension() != ".safetensors" || path.filename().string().starts_with(".")) continue;
      for (const Safetensor& tensor : files_.emplace_back(path).tensors()) tensors_.emplace(tensor.name, &tensor);
    }
  }
  if (tensors_.empty()) {
    fail("{} is {}, not a folder of safetensors files: convert needs the model's original, unquantized weights",
         folder.string(), model_->description());
  }
  for (const auto& [name, tensor] : tensors_) {
    if (name.ends_with(".trellis")) {
      fail("{} is already quantized, as {}: convert needs the model's original weights", folder.string(),
           model_->description());
    }
  }
  if (!model_->contains("embed_tokens")) fail("{} holds only a draft head", folder.string());
  prefix_ = tensors_.contains("model.embed_tokens.weight") ? "model." : "model.language_model.";
  const auto convolution = tensors_.find(prefix_ + "layers.0.linear_attn.conv1d.weight");
  if (!tensors_.contains(prefix_ + "embed_tokens.weight") ||
      (convolution != tensors_.end() && convolution->second->shape.back() == 1)) {
    fail("{} is laid out as an MLX export: convert needs the model's original weights", folder.string());
  }
  for (const auto& [name, tensor] : tensors_) {
    if (is_vision_linear(*tensor)) add_vision_matrix(*tensor);
  }
}

void Source::add_vision_matrix(const Safetensor& weight) {
  const std::string stem = weight.name.substr(0, weight.name.rfind('.'));
  const auto found = tensors_.find(stem + ".bias");
  if (found == tensors_.end()) fail("tensor {}.bias is missing", stem);
  const std::vector<float> bias = float_values(*found->second);
  const size_t parts = stem.ends_with(".qkv") ? 3 : 1;
  const size_t outputs = weight.shape[0] / parts;
  if (weight.bytes.empty() || bias.size() != weight.shape[0] || outputs * parts != bias.size()) {
    fail("tensor {} has a shape that does not fit its bias", weight.name);
  }
  for (size_t part = 0; part < parts; ++part) {
    const size_t size = weight.bytes.size() / parts;
    vision_matrices_.push_back({.name = parts == 1 ? stem : stem.substr(0, stem.size() - 3) + "qkv"[part] + "_proj",
                                .type = required_float_type(weight),
                                .outputs = static_cast<int>(outputs),
                                .inputs = static_cast<int>(weight.shape[1]),
                                .bytes = weight.bytes.subspan(part * size, size),
                                .bias = {bias.data() + part * outputs, bias.data() + (part + 1) * outputs}});
  }
}

void Source::check_values(int thread_count) const {
  constexpr size_t run = 1 << 16;
  ThreadPool pool(thread_count);
  std::vector buffers(pool.thread_count(), std::vector<float>(run));
  for (const auto& entry : tensors_) {
    const Safetensor& tensor = *entry.second;
    const std::optional<TensorType> type = float_type(tensor);
    if (!type) continue;
    const size_t value_bytes = block_geometry(*type).bytes;
    const size_t count = tensor.bytes.size() / value_bytes;
    pool.for_each(divide_up(count, run), [&](size_t index, int thread) {
      const std::span<float> values = std::span(buffers[thread]).first(std::min(run, count - index * run));
      decode_blocks(*type, &tensor.bytes[index * run * value_bytes], values);
      // EXL3 keeps scales and small tensors in half precision.
      const auto bad = std::ranges::find_if_not(values, [](float value) { return std::abs(value) <= 65504; });
      if (bad == values.end()) return;
      fail("tensor {} holds {}, which is {}", tensor.name, *bad,
           std::isfinite(*bad) ? "too large for 16 bits" : "not finite");
    });
  }
}

}  // namespace pergola::convert

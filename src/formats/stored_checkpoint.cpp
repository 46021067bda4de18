#include "formats/stored_checkpoint.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cmath>
#include <map>

#define XXH_INLINE_ALL
#define XXH_NO_XXH3
#include <xxhash.h>

#include "formats/blocks.h"

namespace pergola {
namespace {

std::vector<float> read_scales(const StoredScales& stored) {
  if (stored.packed_signs) {
    std::vector<float> signs(stored.bytes.size() * 8);
    for (size_t index = 0; index < signs.size(); ++index) {
      signs[index] = (std::to_integer<int>(stored.bytes[index / 8]) >> index % 8 & 1) != 0 ? -1.0F : 1.0F;
    }
    return signs;
  }
  std::vector<float> scales(stored.bytes.size() / 2);
  decode_blocks(TensorType::f16, stored.bytes.data(), scales);
  return scales;
}

}  // namespace

Matrix view_tensor(const std::string& name, const StoredTensor& stored) {
  return {.name = name,
          .type = stored.type,
          .outputs = stored.outputs,
          .inputs = stored.inputs,
          .bytes = stored.bytes,
          .half_bits = stored.half_bits,
          .codebook = stored.codebook,
          .input_scales = read_scales(stored.input_scales),
          .output_scales = read_scales(stored.output_scales)};
}

bool StoredCheckpoint::contains(std::string_view name) const {
  return tensors_.contains(std::string(name == "lm_head" ? "embed_tokens" : name));
}

const std::pair<const std::string, StoredTensor>& StoredCheckpoint::find(std::string_view name) const {
  auto found = tensors_.find(std::string(name));
  if (found == tensors_.end() && name == "lm_head") found = tensors_.find("embed_tokens");
  if (found != tensors_.end()) return *found;
  if (!contains("embed_tokens")) fail("{} holds only an MTP head, so it can serve only as a draft model (-md)", name_);
  fail("{} has no tensor {}", name_, name);
}

Matrix StoredCheckpoint::matrix(std::string_view name) const {
  const auto& [key, stored] = find(name);
  if (stored.change != StoredTensor::Change::none) fail("{} is a vector, not a matrix", name);
  return view_tensor(key, stored);
}

std::vector<float> StoredCheckpoint::vector(std::string_view name) const {
  const auto& [key, stored] = find(name);
  std::vector<float> values = decode_matrix(view_tensor(key, stored));
  for (float& value : values) {
    if (stored.change == StoredTensor::Change::add_one) value += 1;
    if (stored.change == StoredTensor::Change::negate_exponential) value = -std::exp(value);
    if (!std::isfinite(value)) fail("{} is damaged: its tensor {} holds {}", name_, name, value);
  }
  return values;
}

std::string StoredCheckpoint::fingerprint() const {
  return fmt::format("{:016x}", XXH64(identity_.data(), identity_.size(), 0));
}

StoredCheckpoint::Census StoredCheckpoint::take_census() const {
  const bool has_trunk = contains("embed_tokens");
  std::map<std::pair<TensorType, Codebook>, double> counts;
  double weights = 0;
  double bits = 0;
  for (const auto& [name, stored] : tensors_) {
    if (has_trunk && !name.starts_with("layers.")) continue;
    if (!name.ends_with("_proj") && !name.ends_with("_qkv") && !name.ends_with("_z")) continue;
    const double count = static_cast<double>(stored.outputs) * stored.inputs;
    counts[{stored.type, stored.codebook}] += count;
    weights += count;
    bits +=
        stored.type == TensorType::exl3 ? count * stored.half_bits / 2 : 8 * static_cast<double>(stored.bytes.size());
  }
  const auto [type, codebook] =
      std::ranges::max_element(counts, {}, [](const auto& entry) { return entry.second; })->first;
  return {type, codebook, bits / weights};
}

void refuse_placeholder(const MappedFile& file) {
  const std::string_view text = file.text();
  if (text.empty()) fail("the file is empty");
  if (text.starts_with("version https://git-lfs")) fail("this is a Git LFS pointer, not the file: run `git lfs pull`");
  for (const std::string_view opening : {"<!DOCTYPE", "<!doctype", "<html>"}) {
    if (text.starts_with(opening)) fail("this is a web page, not the file that it shows");
  }
}

std::string describe_shape(std::span<const uint64_t> shape) { return fmt::format("[{}]", fmt::join(shape, ", ")); }

std::pair<std::string, std::string> split_merge(std::string_view merge) {
  const size_t space = merge.find(' ', 1);
  if (space == std::string_view::npos) fail("the tokenizer's merge \"{:.64}\" is not a pair", merge);
  return {std::string(merge.substr(0, space)), std::string(merge.substr(space + 1))};
}

void complete_stop_tokens(TextAssets& assets) {
  std::vector<Token> stops;
  const auto add = [&](Token id) {
    const bool exists = id >= 0 && id < std::ssize(assets.vocabulary.tokens);
    if (exists && std::ranges::count(stops, id) == 0) stops.push_back(id);
  };
  std::ranges::for_each(assets.stop_tokens, add);
  for (const AddedToken& token : assets.vocabulary.added) {
    if (token.text == assets.eos_token || token.text == "<|im_end|>" || token.text == "<|endoftext|>") add(token.id);
  }
  assets.stop_tokens = std::move(stops);
}

std::string_view builtin_chat_template() {
  return
#include "chat_template.inc"
      ;
}

}  // namespace pergola

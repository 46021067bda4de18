#include "convert/output.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <utility>

#include "convert/metadata.h"
#include "core/error.h"
#include "formats/blocks.h"
#include "formats/names.h"
#include "formats/scalars.h"
#include "formats/tensor_list.h"
#include "formats/trellis.h"

namespace pergola::convert {
namespace {

SafetensorsWriter::Source reader_of(std::span<const std::byte> bytes) {
  return
      [bytes](size_t offset, std::span<std::byte> piece) { std::memcpy(piece.data(), &bytes[offset], piece.size()); };
}

void add_halves(SafetensorsWriter& writer, const std::string& name, std::span<const float> values) {
  std::vector<uint16_t> halves(padded(values.size()));
  std::ranges::transform(values, halves.begin(), narrow_f16);
  writer.add(name, "F16", {halves.size()}, std::as_bytes(std::span(halves)));
}

// The output's tensors, in modules that no shard divides.
class Contents {
 public:
  struct Entry {
    Safetensor tensor;
    std::optional<TensorType> stored;  // If set, the type of the bytes, which are yet to be made F16.

    size_t byte_count() const {
      return stored ? tensor.bytes.size() / block_geometry(*stored).bytes * 2 : tensor.bytes.size();
    }
  };

  Contents(const Source& source, std::span<const std::filesystem::path> parts) : source_(source) {
    for (const std::filesystem::path& path : parts) {
      for (const Safetensor& tensor : parts_.emplace_back(path).tensors()) {
        quantized_[tensor.name.substr(0, tensor.name.rfind('.'))].push_back(tensor);
      }
    }
    std::optional<int> layer;
    const TensorVisitor add = [&](const TensorSpec& spec) {
      if (std::exchange(layer, spec.layer) != spec.layer) modules.emplace_back();
      add_text_tensor(spec);
    };
    visit_trunk_tensors(source.model().config(), add);
    if (source.has_mtp()) visit_mtp_tensors(source.model().config(), add);
    add_vision_tower();
  }

  std::vector<std::vector<Entry>> modules;

 private:
  bool add_if_quantized(const std::string& stem) {
    const auto found = quantized_.find(stem);
    if (found == quantized_.end()) return false;
    for (const Safetensor& tensor : found->second) modules.back().push_back({tensor});
    return true;
  }

  void add_plain(Safetensor tensor, bool in_half_precision) {
    const std::optional<TensorType> stored = in_half_precision ? find_block_type(tensor.dtype) : std::nullopt;
    if (stored) tensor.dtype = "F16";
    modules.back().push_back({std::move(tensor), stored});
  }

  void add_text_tensor(const TensorSpec& spec) {
    const std::string stem = folder_tensor_stem(spec, source_.output_prefix());
    if (add_if_quantized(stem)) return;
    const std::string name = stem + folder_tensor_suffix(spec);
    if (is_matrix(spec.role)) {
      const Matrix matrix = source_.model().matrix(spec.name());
      const std::vector<uint64_t> shape = {static_cast<uint64_t>(spec.outputs), static_cast<uint64_t>(spec.inputs)};
      add_plain({name, std::string(tensor_type_name(matrix.type)), shape, matrix.bytes},
                spec.role != TensorRole::embedding || matrix.type == TensorType::f32);
      return;
    }
    Safetensor tensor = *source_.tensors().at(folder_tensor_stem(spec, source_.prefix()) + folder_tensor_suffix(spec));
    tensor.name = name;
    add_plain(tensor, spec.role == TensorRole::norm && tensor.dtype == "F32");
  }

  void add_vision_tower() {
    modules.emplace_back();
    bool is_quantized = false;
    for (const Matrix& matrix : source_.vision_matrices()) is_quantized = add_if_quantized(matrix.name);
    for (const auto& [name, tensor] : source_.tensors()) {
      const std::string stem = name.substr(0, name.rfind('.'));
      if (!name.starts_with(vision_prefix) || quantized_.contains(stem)) continue;
      // ExLlamaV3 keeps the fused qkv beside its quantized parts.
      add_plain(*tensor, is_quantized && !stem.ends_with(".qkv") && !stem.ends_with(".pos_embed"));
    }
  }

  const Source& source_;
  std::deque<SafetensorsFile> parts_;
  std::map<std::string, std::vector<Safetensor>> quantized_;  // By stem.
};

SafetensorsWriter::Source reader_of(const Contents::Entry& entry) {
  if (!entry.stored) return reader_of(entry.tensor.bytes);
  return [&entry](size_t offset, std::span<std::byte> piece) {
    std::vector<float> values(piece.size() / 2);
    decode_blocks(*entry.stored, &entry.tensor.bytes[offset / 2 * block_geometry(*entry.stored).bytes], values);
    std::vector<uint16_t> halves(values.size());
    std::ranges::transform(values, halves.begin(), narrow_f16);
    std::memcpy(piece.data(), halves.data(), piece.size());
  };
}

}  // namespace

void add_quantized(SafetensorsWriter& writer, const Source& source, const Matrix& matrix) {
  const bool is_in_trunk = matrix.name.starts_with("layers.");
  const std::string stem = (is_in_trunk ? source.output_prefix() : "") + matrix.name;
  writer.add(stem + ".trellis", "I16",
             {matrix.input_scales.size() / trellis_tile_side, matrix.output_scales.size() / trellis_tile_side,
              static_cast<uint64_t>(trellis_tile_bytes(matrix.half_bits)) / 2},
             reader_of(matrix.bytes));
  add_halves(writer, stem + ".suh", matrix.input_scales);
  add_halves(writer, stem + ".svh", matrix.output_scales);
  if (!matrix.bias.empty()) add_halves(writer, stem + ".bias", matrix.bias);
  const uint32_t marker = codebook_hash(Codebook::mul1).multiplier;
  writer.add(stem + ".mul1", "I32", {}, std::as_bytes(std::span(&marker, 1)));
}

OwnedMatrix read_quantized(const SafetensorsFile& part, const Source& source, Matrix shape) {
  const std::string stem = source.output_prefix() + shape.name;
  OwnedMatrix result(std::move(shape));
  const auto read = [&]<typename Value>(const auto& stored, std::vector<Value>& values) {
    if (stored.size() != values.size()) fail("{} is damaged in the work folder: delete that folder", stem);
    std::ranges::copy(stored, values.begin());
  };
  read(part.at(stem + ".trellis").bytes, result.bytes);
  read(part.floats(stem + ".suh"), result.matrix.input_scales);
  read(part.floats(stem + ".svh"), result.matrix.output_scales);
  return result;
}

size_t assemble(const Source& source, std::span<const std::filesystem::path> parts,
                const OutputDescription& description, const std::filesystem::path& folder) {
  const Contents contents(source, parts);
  std::vector<std::vector<const Contents::Entry*>> shards;
  size_t shard_bytes = 0;
  for (const auto& entries : contents.modules) {
    size_t bytes = 0;
    for (const Contents::Entry& entry : entries) bytes += entry.byte_count();
    if (bytes == 0) continue;
    if (shards.empty() || shard_bytes + bytes > description.shard_bytes) {
      shards.emplace_back();
      shard_bytes = 0;
    }
    shard_bytes += bytes;
    for (const Contents::Entry& entry : entries) shards.back().push_back(&entry);
  }

  std::map<std::string, std::vector<Safetensor>> listing;
  size_t total_bytes = 0;
  for (size_t index = 0; index < shards.size(); ++index) {
    const std::string name = shards.size() == 1
                                 ? "model.safetensors"
                                 : fmt::format("model-{:05}-of-{:05}.safetensors", index + 1, shards.size());
    SafetensorsWriter writer;
    for (const Contents::Entry* entry : shards[index]) {
      writer.add(entry->tensor.name, entry->tensor.dtype, entry->tensor.shape, reader_of(*entry));
      listing[name].push_back(entry->tensor);
    }
    writer.write(folder / name);
    total_bytes += std::filesystem::file_size(folder / name);
  }
  write_metadata(source, description, listing, folder);
  return total_bytes;
}

}  // namespace pergola::convert

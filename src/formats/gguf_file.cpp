#include "formats/gguf_file.h"

#include <bit>
#include <climits>
#include <cmath>
#include <numeric>

#include "formats/blocks.h"
#include "formats/scalars.h"
#include "formats/stored_checkpoint.h"

namespace pergola {
namespace {

constexpr uint64_t most_entries = 1 << 20;
constexpr uint64_t longest_list = 1 << 23;

class Cursor {
 public:
  explicit Cursor(std::string_view text) : rest_(text) {}

  std::string_view rest() const { return rest_; }

  std::string_view take(uint64_t size) {
    if (size > rest_.size()) {
      fail("the file is cut off or damaged: its header wants {} bytes where {} are left", size, rest_.size());
    }
    const std::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(size);
    return taken;
  }

  template <typename Value>
  Value read() {
    return load_unaligned<Value>(take(sizeof(Value)).data());
  }

  std::string_view string() { return take(read<uint64_t>()); }

  // Bounded, because names end up in messages.
  std::string_view name() {
    const std::string_view text = string();
    if (text.size() > 1024) fail("the header is damaged: it has a name of {} bytes", text.size());
    return text;
  }

 private:
  std::string_view rest_;
};

double read_number(Cursor& cursor, GgufType type) {
  switch (type) {
      // clang-format off
    case GgufType::u8: case GgufType::boolean: return cursor.read<uint8_t>();
    case GgufType::i8: return cursor.read<int8_t>();
    case GgufType::u16: return cursor.read<uint16_t>();
    case GgufType::i16: return cursor.read<int16_t>();
    case GgufType::u32: return cursor.read<uint32_t>();
    case GgufType::i32: return cursor.read<int32_t>();
    case GgufType::u64: return static_cast<double>(cursor.read<uint64_t>());
    case GgufType::i64: return static_cast<double>(cursor.read<int64_t>());
    case GgufType::f32: return cursor.read<float>();
    case GgufType::f64: return cursor.read<double>();
      // clang-format on
    default:
      fail("the header is damaged: it has a value of the unknown type {}", static_cast<uint32_t>(type));
  }
}

GgufValue read_value(Cursor& cursor, std::string_view key) {
  GgufValue value{cursor.read<GgufType>(), 1};
  if (value.type == GgufType::array) value = {cursor.read<GgufType>(), cursor.read<uint64_t>()};
  if (value.count > longest_list) fail("the header is damaged: it gives {} a length of {}", key, value.count);
  const std::string_view start = cursor.rest();
  for (uint64_t index = 0; index < value.count; ++index) {
    if (value.type == GgufType::string) {
      cursor.string();
    } else {
      read_number(cursor, value.type);
    }
  }
  value.bytes = start.substr(0, start.size() - cursor.rest().size());
  return value;
}

TensorType tensor_type(uint32_t id, std::string_view tensor) {
  for (const TensorType type : block_types()) {
    if (static_cast<uint32_t>(type) == id) return type;
  }
  static const std::map<uint32_t, std::string_view> others = {{9, "Q8_1"},   {15, "Q8_K"},  {24, "I8"},   {25, "I16"},
                                                              {26, "I32"},   {27, "I64"},   {28, "F64"},  {34, "TQ1_0"},
                                                              {35, "TQ2_0"}, {40, "NVFP4"}, {41, "Q1_0"}, {42, "Q2_0"}};
  if (others.contains(id)) fail("tensor {} has the unsupported type {}", tensor, others.at(id));
  fail("tensor {} has the unknown type {}{}", tensor, id, id >= 133 && id < 512 ? ", probably ik_llama.cpp's" : "");
}

uint64_t tensor_bytes(const GgufTensor& tensor) {
  const BlockGeometry geometry = block_geometry(tensor.type);
  if (tensor.shape[0] % geometry.weights != 0) {
    fail("tensor {} has rows of {}, but {} needs a multiple of {}", tensor.name, tensor.shape[0],
         tensor_type_name(tensor.type), geometry.weights);
  }
  uint64_t size = geometry.bytes;
  for (size_t axis = 0; axis < tensor.shape.size(); ++axis) {
    if (__builtin_mul_overflow(size, tensor.shape[axis] / (axis == 0 ? geometry.weights : 1), &size)) {
      fail("tensor {} has the impossible shape {}", tensor.name, describe_shape(tensor.shape));
    }
  }
  return size;
}

int to_integer(double number, std::string_view key) {
  if (!(std::abs(number) <= INT_MAX) || std::trunc(number) != number)
    fail("{} is {}, which is out of range", key, number);
  return static_cast<int>(number);
}

}  // namespace

GgufFile::GgufFile(const std::filesystem::path& path) : file_(path) {
  reading(path, [&] { parse(); });
}

void GgufFile::parse() {
  refuse_placeholder(file_);
  if (!file_.text().starts_with("GGUF")) fail("this is not a GGUF file");
  Cursor cursor(file_.text().substr(4));
  const auto version = cursor.read<uint32_t>();
  if (version == 3U << 24) fail("big-endian GGUF files are not supported");
  if (version != 2 && version != 3) fail("GGUF version {} is not supported, only 2 and 3", version);
  const auto tensor_count = cursor.read<uint64_t>();
  const auto value_count = cursor.read<uint64_t>();
  if (tensor_count > most_entries || value_count > most_entries) {
    fail("the header is damaged: it claims {} tensors and {} metadata keys", tensor_count, value_count);
  }

  for (uint64_t index = 0; index < value_count; ++index) {
    const std::string_view key = cursor.name();
    if (!values_.emplace(key, read_value(cursor, key)).second) fail("the header has the key \"{}\" twice", key);
  }

  std::vector<std::pair<uint64_t, size_t>> offsets;
  for (size_t index = 0; index < tensor_count; ++index) {
    GgufTensor& tensor = tensors_.emplace_back(cursor.name());
    const auto rank = cursor.read<uint32_t>();
    if (rank < 1 || rank > 5) fail("the header is damaged: tensor {} has {} dimensions", tensor.name, rank);
    for (uint32_t axis = 0; axis < rank; ++axis) tensor.shape.push_back(cursor.read<uint64_t>());
    tensor.type = tensor_type(cursor.read<uint32_t>(), tensor.name);
    offsets.emplace_back(cursor.read<uint64_t>(), index);
  }

  const int alignment = integer("general.alignment").value_or(32);
  if (alignment < 1 || !std::has_single_bit(static_cast<unsigned>(alignment)))
    fail("general.alignment is {}", alignment);
  const size_t file_size = file_.bytes().size();
  const auto data =
      file_.bytes().subspan(std::min(round_up<size_t>(file_size - cursor.rest().size(), alignment), file_size));
  // Tensors lie end to end. Where they do not, a size is wrong: forks give other layouts the same type numbers.
  std::ranges::sort(offsets);
  for (size_t place = 0; place < offsets.size(); ++place) {
    const auto [offset, index] = offsets[place];
    GgufTensor& tensor = tensors_[index];
    const uint64_t size = tensor_bytes(tensor);
    if (offset > data.size() || size > data.size() - offset) {
      fail("the file is cut off or damaged: tensor {} needs {} bytes at offset {}, and the data end at {}", tensor.name,
           size, offset, data.size());
    }
    const uint64_t room = place + 1 < offsets.size() ? offsets[place + 1].first - offset : size;
    if (room < size || room > round_up<uint64_t>(size, alignment)) {
      fail("tensor {} takes {} bytes in the file, but {} {} needs {}", tensor.name, room, tensor_type_name(tensor.type),
           describe_shape(tensor.shape), size);
    }
    tensor.bytes = data.subspan(offset, size);
  }
}

const GgufValue* GgufFile::find(std::string_view key, bool is_text, uint64_t most_elements) const {
  const auto found = values_.find(key);
  if (found == values_.end() || found->second.count == 0) return nullptr;
  if ((found->second.type == GgufType::string) != is_text) fail("{} must hold {}", key, is_text ? "text" : "numbers");
  if (found->second.count > most_elements) fail("{} must be one value, not a list", key);
  return &found->second;
}

std::optional<std::string_view> GgufFile::string(std::string_view key) const {
  const GgufValue* value = find(key, true, 1);
  return value == nullptr ? std::nullopt : std::optional(Cursor(value->bytes).string());
}

std::optional<double> GgufFile::number(std::string_view key) const {
  const GgufValue* value = find(key, false, 1);
  if (value == nullptr) return std::nullopt;
  Cursor cursor(value->bytes);
  const double result = read_number(cursor, value->type);
  if (!(std::abs(result) < 1e30)) fail("{} is {}", key, result);
  return result;
}

std::optional<int> GgufFile::integer(std::string_view key) const {
  const std::optional<double> value = number(key);
  return value ? std::optional(to_integer(*value, key)) : std::nullopt;
}

std::vector<std::string_view> GgufFile::strings(std::string_view key) const {
  std::vector<std::string_view> result;
  if (const GgufValue* value = find(key, true, longest_list)) {
    for (Cursor cursor(value->bytes); result.size() < value->count;) result.push_back(cursor.string());
  }
  return result;
}

std::vector<int> GgufFile::integers(std::string_view key) const {
  std::vector<int> result;
  if (const GgufValue* value = find(key, false, longest_list)) {
    for (Cursor cursor(value->bytes); result.size() < value->count;) {
      result.push_back(to_integer(read_number(cursor, value->type), key));
    }
  }
  return result;
}

}  // namespace pergola

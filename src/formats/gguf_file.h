#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "core/mapped_file.h"
#include "formats/tensor_type.h"

namespace pergola {

enum class GgufType : uint32_t { u8, i8, u16, i16, u32, i32, f32, boolean, string, array, u64, i64, f64 };

enum class GgufTokenKind : uint8_t { normal = 1, control = 3, user_defined = 4, unused = 5 };

// A metadata value, undecoded. A scalar is a list of one.
struct GgufValue {
  GgufType type;
  uint64_t count;
  std::string_view bytes;
};

struct GgufTensor {
  std::string_view name;
  TensorType type;
  std::vector<uint64_t> shape;  // The fastest dimension first.
  std::span<const std::byte> bytes;
};

// One GGUF container. Opening checks every count and size against the file, and allocates for none of them unseen.
class GgufFile {
 public:
  explicit GgufFile(const std::filesystem::path& path);

  const MappedFile& file() const { return file_; }
  std::span<const GgufTensor> tensors() const { return tensors_; }
  const std::map<std::string_view, GgufValue>& values() const { return values_; }

  // Each is empty if the key is absent, and fails if its value is of another kind. Integers may have any width.
  std::optional<std::string_view> string(std::string_view key) const;
  std::optional<double> number(std::string_view key) const;
  std::optional<int> integer(std::string_view key) const;
  std::vector<std::string_view> strings(std::string_view key) const;
  std::vector<int> integers(std::string_view key) const;

 private:
  void parse();
  const GgufValue* find(std::string_view key, bool is_text, uint64_t most_elements) const;

  MappedFile file_;
  std::map<std::string_view, GgufValue> values_;
  std::vector<GgufTensor> tensors_;
};

}  // namespace pergola

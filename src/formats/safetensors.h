#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "core/mapped_file.h"

namespace pergola {

struct Safetensor {
  std::string name;
  std::string dtype;  // "BF16", "I16" and so on.
  std::vector<uint64_t> shape;
  std::span<const std::byte> bytes;  // At any alignment.
};

// Opening checks that each tensor lies within the file and has as many bytes as its shape needs.
class SafetensorsFile {
 public:
  explicit SafetensorsFile(const std::filesystem::path& path);

  const MappedFile& file() const { return file_; }
  std::span<const Safetensor> tensors() const { return tensors_; }
  const std::map<std::string, std::string>& metadata() const { return metadata_; }

  // These two search through all the tensors, and fail if there is none of that name.
  const Safetensor& at(std::string_view name) const;
  std::vector<float> floats(std::string_view name) const;

 private:
  MappedFile file_;
  std::vector<Safetensor> tensors_;
  std::map<std::string, std::string> metadata_;
};

// Collects tensors, then writes them a piece at a time, so that none need be whole in memory.
class SafetensorsWriter {
 public:
  using Source = std::function<void(size_t offset, std::span<std::byte> destination)>;

  void add(std::string name, std::string dtype, std::vector<uint64_t> shape, Source source);
  // Copies the bytes.
  void add(std::string name, std::string dtype, std::vector<uint64_t> shape, std::span<const std::byte> bytes);

  // The file appears only when it is whole.
  void write(const std::filesystem::path& path, const std::map<std::string, std::string>& metadata = {}) const;

 private:
  std::vector<std::pair<Safetensor, Source>> tensors_;
};

}  // namespace pergola

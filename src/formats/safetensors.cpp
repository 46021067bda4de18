#include "formats/safetensors.h"

#include <nlohmann/json.hpp>

#include "core/file.h"
#include "formats/blocks.h"
#include "formats/scalars.h"
#include "formats/stored_checkpoint.h"

namespace pergola {
namespace {

using Json = nlohmann::json;

// The format's own limit.
constexpr uint64_t largest_header_bytes = 100'000'000;

uint64_t element_bytes(const Safetensor& tensor) {
  const std::string_view dtype = tensor.dtype;
  if (dtype == "BF16" || dtype == "F16" || dtype == "I16" || dtype == "U16") return 2;
  if (dtype == "F32" || dtype == "I32" || dtype == "U32") return 4;
  if (dtype == "F64" || dtype == "I64" || dtype == "U64") return 8;
  if (dtype == "U8" || dtype == "I8" || dtype == "BOOL" || dtype.starts_with("F8_")) return 1;
  fail("tensor {} has the unsupported type \"{}\"", tensor.name, dtype);
}

uint64_t needed_bytes(const Safetensor& tensor) {
  uint64_t size = element_bytes(tensor);
  for (const uint64_t extent : tensor.shape) {
    if (__builtin_mul_overflow(size, extent, &size)) fail("tensor {} has an impossible shape", tensor.name);
  }
  return size;
}

// Reads the header as a stream of events: a tree of a large model's 120,000 entries takes several times as long.
class HeaderReader {
 public:
  HeaderReader(std::span<const std::byte> data, std::vector<Safetensor>& tensors,
               std::map<std::string, std::string>& metadata)
      : data_(data), tensors_(tensors), metadata_(metadata) {}

  bool start_object(size_t /*size*/) {
    if (++depth_ > 2) return malformed();
    offsets_.clear();
    return true;
  }
  bool end_object() {
    if (depth_-- == 2 && !in_metadata()) finish_tensor();
    return true;
  }
  bool start_array(size_t /*size*/) { return depth_++ == 2 || malformed(); }
  bool end_array() { return depth_-- == 3; }
  bool key(std::string& text) {
    if (depth_ == 1) {
      tensor_ = {.name = text};
    } else {
      field_ = text;
    }
    return true;
  }
  bool string(std::string& text) {
    if (depth_ != 2) return malformed();
    if (in_metadata()) metadata_[field_] = text;
    if (field_ == "dtype") tensor_.dtype = text;
    return true;
  }
  bool number_unsigned(uint64_t number) {
    if (depth_ != 3) return other_value();
    std::vector<uint64_t>& list = field_ == "shape" ? tensor_.shape : offsets_;
    list.push_back(number);
    return list.size() <= 8 || malformed();
  }
  bool null() const { return other_value(); }
  bool boolean(bool /*value*/) const { return other_value(); }
  bool number_integer(int64_t /*value*/) const { return other_value(); }
  bool number_float(double /*value*/, const std::string& /*text*/) const { return other_value(); }
  bool binary(Json::binary_t& /*value*/) const { return malformed(); }
  static bool parse_error(size_t position, const std::string& /*token*/, const Json::exception& /*error*/) {
    fail("the header is not valid JSON at byte {}", position);
  }

 private:
  bool in_metadata() const { return tensor_.name == "__metadata__"; }
  bool other_value() const { return in_metadata() || malformed(); }
  bool malformed() const { fail("the header's entry \"{}\" is malformed", tensor_.name); }

  void finish_tensor() {
    if (offsets_.size() != 2 || offsets_[0] > offsets_[1]) malformed();
    if (offsets_[1] > data_.size()) {
      fail("the file is cut off: tensor {} ends {} bytes after it", tensor_.name, offsets_[1] - data_.size());
    }
    tensor_.bytes = data_.subspan(offsets_[0], offsets_[1] - offsets_[0]);
    if (tensor_.bytes.size() != needed_bytes(tensor_)) {
      fail("tensor {} has {} bytes, but {} {} needs {}", tensor_.name, tensor_.bytes.size(), tensor_.dtype,
           describe_shape(tensor_.shape), needed_bytes(tensor_));
    }
    tensors_.push_back(std::exchange(tensor_, {}));
  }

  std::span<const std::byte> data_;
  std::vector<Safetensor>& tensors_;
  std::map<std::string, std::string>& metadata_;
  int depth_ = 0;
  Safetensor tensor_;
  std::string field_;
  std::vector<uint64_t> offsets_;
};

}  // namespace

SafetensorsFile::SafetensorsFile(const std::filesystem::path& path) : file_(path) {
  reading(path, [&] {
    refuse_placeholder(file_);
    const std::string_view text = file_.text();
    if (text.size() <= 8) fail("the file is cut off within its header");
    const auto header_bytes = load_unaligned<uint64_t>(text.data());
    if (text[8] != '{' || header_bytes > largest_header_bytes) fail("this is not a safetensors file");
    if (header_bytes > text.size() - 8) fail("the file is cut off within its header");
    HeaderReader reader(file_.bytes().subspan(8 + header_bytes), tensors_, metadata_);
    Json::sax_parse(text.data() + 8, text.data() + 8 + header_bytes, &reader);
  });
}

const Safetensor& SafetensorsFile::at(std::string_view name) const {
  const auto found = std::ranges::find(tensors_, name, &Safetensor::name);
  if (found == tensors_.end()) fail("{} has no tensor {}", file_.path().string(), name);
  return *found;
}

std::vector<float> SafetensorsFile::floats(std::string_view name) const {
  const Safetensor& tensor = at(name);
  const std::optional<TensorType> type = find_block_type(tensor.dtype);
  if (!type) fail("tensor {} of {} holds {}, not floating-point numbers", name, file_.path().string(), tensor.dtype);
  std::vector<float> values(tensor.bytes.size() / element_bytes(tensor));
  decode_blocks(*type, tensor.bytes.data(), values);
  return values;
}

void SafetensorsWriter::add(std::string name, std::string dtype, std::vector<uint64_t> shape, Source source) {
  tensors_.emplace_back(Safetensor{std::move(name), std::move(dtype), std::move(shape)}, std::move(source));
}

void SafetensorsWriter::add(std::string name, std::string dtype, std::vector<uint64_t> shape,
                            std::span<const std::byte> bytes) {
  if (needed_bytes({name, dtype, shape}) != bytes.size()) fail("the bytes of tensor {} do not match its shape", name);
  add(std::move(name), std::move(dtype), std::move(shape),
      [copy = std::vector(bytes.begin(), bytes.end())](size_t offset, std::span<std::byte> destination) {
        std::ranges::copy(std::span(copy).subspan(offset, destination.size()), destination.begin());
      });
}

void SafetensorsWriter::write(const std::filesystem::path& path,
                              const std::map<std::string, std::string>& metadata) const {
  Json entries = Json::object();
  if (!metadata.empty()) entries["__metadata__"] = metadata;
  uint64_t end = 0;
  for (const auto& [tensor, source] : tensors_) {
    const uint64_t start = std::exchange(end, end + needed_bytes(tensor));
    entries[tensor.name] = {{"dtype", tensor.dtype}, {"shape", tensor.shape}, {"data_offsets", {start, end}}};
  }
  std::string header = entries.dump();
  header.resize(round_up<size_t>(header.size(), 8), ' ');
  const uint64_t header_bytes = header.size();

  replace_file(path, [&](File& file) {
    file.write(std::as_bytes(std::span(&header_bytes, 1)));
    file.write(header);
    for (const auto& [tensor, source] : tensors_) file.write_pieces(needed_bytes(tensor), source);
  });
}

}  // namespace pergola

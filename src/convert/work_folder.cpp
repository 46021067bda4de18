#include "convert/work_folder.h"

#include <fmt/format.h>
#include <sys/file.h>

#include <algorithm>

#include "core/error.h"
#include "core/mapped_file.h"
#include "formats/safetensors.h"

namespace pergola::convert {
namespace {

namespace fs = std::filesystem;

// The number changes with the files' layout, and whenever the same job would give other bytes.
constexpr std::string_view format_line = "pergola convert, work folder 2\n";
constexpr std::string_view any_format = format_line.substr(0, format_line.rfind(' '));

bool is_half_written(const fs::path& path) { return path.extension() == ".incomplete"; }

}  // namespace

fs::path check_output(const fs::path& output, const fs::path& source) {
  fs::path path = fs::weakly_canonical(fs::absolute(output));
  if (!path.has_filename()) path = path.parent_path();
  const fs::path original = fs::canonical(source);
  if (std::ranges::mismatch(original, path).in1 == original.end()) {
    fail("the output {} lies in the source's folder, which is never changed", output.string());
  }
  if (!fs::exists(path)) return path;
  if (!fs::is_directory(path)) fail("the output {} is a file, not a folder", output.string());
  if (!fs::is_empty(path)) fail("the output folder {} is not empty", output.string());
  if (path == fs::current_path() ||
      File(path, O_RDONLY).status().st_dev != File(path.parent_path(), O_RDONLY).status().st_dev) {
    fail("the output {} is the current folder or a mount point: name a new folder inside it", output.string());
  }
  return path;
}

WorkFolder::WorkFolder(const fs::path& output, const std::string& job)
    : output_(output), path_(output.string() + ".converting") {
  if (std::error_code error; !fs::create_directories(path_, error) && error) {
    fail("cannot make the folder {}: {}", path_.string(), error.message());
  }
  lock_ = std::make_unique<File>(path_, O_RDONLY);
  if (flock(lock_->descriptor(), LOCK_EX | LOCK_NB) != 0) fail("another conversion is using {}", path_.string());

  const fs::path job_path = path_ / "job";
  const std::string wanted = std::string(format_line) + job;
  std::vector<fs::path> leftovers;
  for (const fs::path& entry : fs::directory_iterator(path_)) {
    if (is_half_written(entry)) {
      leftovers.push_back(entry);
    } else if (entry != job_path) {
      is_resumed_ = true;
    }
  }
  if (is_resumed_ && !fs::exists(job_path)) fail("{} is in the way, and is not a conversion's", path_.string());
  if (const std::string found(is_resumed_ ? MappedFile(job_path).text() : wanted); found != wanted) {
    if (!found.starts_with(any_format) || found.substr(found.find('\n') + 1) != job) {
      fail("{} holds a conversion with other options or another source: repeat that, or delete it", path_.string());
    }
    is_resumed_ = false;
    is_restarted_ = true;
    for (const fs::path& entry : fs::directory_iterator(path_)) {
      if (entry != job_path) leftovers.push_back(entry);
    }
  }
  for (const fs::path& entry : leftovers) fs::remove_all(entry);
  if (!is_resumed_) replace_file(job_path, wanted);
}

template <typename Value>
std::vector<Value> WorkFolder::load_list(const std::string& name) const {
  if (!fs::exists(path_ / name)) return {};
  const MappedFile file(path_ / name);
  std::vector<Value> values(file.bytes().size() / sizeof(Value));
  std::ranges::copy(file.bytes().first(values.size() * sizeof(Value)),
                    std::as_writable_bytes(std::span(values)).begin());
  return values;
}

template std::vector<Token> WorkFolder::load_list(const std::string&) const;
template std::vector<double> WorkFolder::load_list(const std::string&) const;

void WorkFolder::save_state(const std::string& name, const PassState& state) const {
  SafetensorsWriter writer;
  for (size_t index = 0; index < state.streams.size(); ++index) {
    const Stream& stream = state.streams[index];
    writer.add(std::to_string(index), "F32", {stream.shape().rows, stream.shape().length, stream.shape().width},
               [&stream](size_t offset, std::span<std::byte> piece) { stream.read(offset, piece); });
  }
  writer.write(path_ / name, {{"next_block", std::to_string(state.next_block)}});
}

PassState WorkFolder::load_state(const std::string& name, Arithmetic& arithmetic, Home home) const {
  if (!fs::exists(path_ / name)) return {};
  const SafetensorsFile file(path_ / name);
  PassState state{std::stoi(file.metadata().at("next_block"))};
  for (size_t index = 0; index < file.tensors().size(); ++index) {
    const Safetensor& tensor = file.at(std::to_string(index));
    if (tensor.dtype != "F32" || tensor.shape.size() != 3) fail("{} is damaged: delete it", (path_ / name).string());
    state.streams.emplace_back(arithmetic, home, Stream::Shape{tensor.shape[0], tensor.shape[1], tensor.shape[2]})
        .write(tensor.bytes);
  }
  return state;
}

fs::path WorkFolder::part(int index) const { return path_ / fmt::format("part-{:04}", index); }

fs::path WorkFolder::start_model() const {
  fs::remove_all(path_ / "model");
  fs::create_directory(path_ / "model");
  return path_ / "model";
}

void WorkFolder::publish() const {
  std::error_code error;
  fs::rename(path_ / "model", output_, error);
  if (error) fail("cannot move the finished model to {}: {}", output_.string(), error.message());
  fs::remove_all(path_);
}

}  // namespace pergola::convert

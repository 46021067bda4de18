#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "convert/stream.h"
#include "core/file.h"
#include "core/numeric.h"

namespace pergola::convert {

// How far the measuring pass through the blocks has come.
struct PassState {
  int next_block = 0;
  std::vector<Stream> streams;
};

// Refuses an output that holds anything, lies in the source or cannot be renamed to. Returns its absolute path.
std::filesystem::path check_output(const std::filesystem::path& output, const std::filesystem::path& source);

// OUTPUT.converting, where a conversion keeps what it has finished. Each file in it is whole or absent.
class WorkFolder {
 public:
  // `job` is all that the result depends on. Refuses a folder that is in use, or holds the work of another job.
  WorkFolder(const std::filesystem::path& output, const std::string& job);

  const std::filesystem::path& path() const { return path_; }
  bool is_resumed() const { return is_resumed_; }
  // It held the work of another release, which is gone now.
  bool is_restarted() const { return is_restarted_; }

  // What was never saved loads as empty.
  template <typename Value>
  void save_list(const std::string& name, const std::vector<Value>& values) const {
    replace_file(path_ / name, [&](File& file) { file.write(std::as_bytes(std::span(values))); });
  }
  template <typename Value>
  std::vector<Value> load_list(const std::string& name) const;

  void save_state(const std::string& name, const PassState& state) const;
  PassState load_state(const std::string& name, Arithmetic& arithmetic, Home home) const;

  // A safetensors file of finished tensors.
  std::filesystem::path part(int index) const;

  // An empty folder to assemble the model in.
  std::filesystem::path start_model() const;
  // Moves that to the output, and removes the rest.
  void publish() const;

 private:
  std::filesystem::path output_;
  std::filesystem::path path_;
  std::unique_ptr<File> lock_;
  bool is_resumed_ = false;
  bool is_restarted_ = false;
};

}  // namespace pergola::convert

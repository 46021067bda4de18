#include "formats/checkpoint.h"

#include "formats/stored_checkpoint.h"
#include "formats/synthetic.h"
#include "formats/tower.h"

namespace pergola {

std::unique_ptr<TowerWeights> Checkpoint::find_tower() const { return nullptr; }

std::unique_ptr<Checkpoint> open_checkpoint(const std::string& location) {
  namespace fs = std::filesystem;
  if (is_synthetic(location)) return open_synthetic(location);
  try {
    const fs::path path(location);
    if (!fs::exists(path)) fail("{} does not exist", location);
    if (fs::is_directory(path)) return open_folder(path);
    if (path.extension() == ".safetensors" || path.filename() == "config.json") {
      return open_folder(fs::absolute(path).parent_path());
    }
    return open_gguf(path);
  } catch (const fs::filesystem_error& error) {
    fail("cannot read {}: {}", error.path1().empty() ? location : error.path1().string(), error.code().message());
  }
}

}  // namespace pergola

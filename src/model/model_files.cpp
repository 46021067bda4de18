#include "model/model_files.h"

#include <tuple>

#include "core/error.h"

namespace pergola {
namespace {

// All that an MTP layer shares with the trunk.
auto draft_shape(const ModelConfig& config) {
  return std::tuple(config.vocabulary_size, config.hidden_size, config.attention.head_count,
                    config.attention.kv_head_count, config.attention.head_size, config.experts.count,
                    config.experts.count > 0 ? config.experts.width : config.feed_forward_size);
}

}  // namespace

ModelFiles open_model_files(const std::string& location, const std::string& draft_location) {
  ModelFiles files{.trunk = open_checkpoint(location)};
  if (!files.trunk->contains("layers.0.input_layernorm")) {
    fail("{} holds only a draft head: give it with -md, beside its model", location);
  }
  if (draft_location.empty()) {
    if (files.trunk->contains("mtp.fc")) files.draft = files.trunk;
    return files;
  }
  files.draft = open_checkpoint(draft_location);
  if (!files.draft->contains("mtp.fc")) {
    fail("{} has no MTP head: -md takes a file with one, not a smaller model", draft_location);
  }
  if (draft_shape(files.draft->config()) != draft_shape(files.trunk->config())) {
    fail("the MTP head in {} is for a model of another size than {}", draft_location, location);
  }
  return files;
}

}  // namespace pergola

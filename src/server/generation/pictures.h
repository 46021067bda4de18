#pragma once

#include <mutex>
#include <semaphore>
#include <unordered_set>

#include "engine/request.h"
#include "model/model_files.h"
#include "picture/picture.h"
#include "server/generation/request.h"

namespace pergola::server {

struct VisionSettings {
  bool enabled = true;
  std::string tower_location;  // Empty to look in the model's files and beside them.
  PictureLimits limits;
};

// Adds the model's vision tower to `files`. One that was not asked for by name and cannot be read is only warned of.
void open_tower(ModelFiles& files, const VisionSettings& settings);

// As clients send it: in lines or not, padded or not, in either alphabet. Empty if it is not base64.
std::shared_ptr<const std::string> decode_base64(std::string_view text);

// Makes a request's pictures ready for the engine. A fault is a RequestError that names the picture's field.
class PictureReader {
 public:
  PictureReader(const TowerWeights& tower, PictureLimits limits) : tower_key_(tower.fingerprint), limits_(limits) {}

  // From the header alone.
  int token_count(const Picture& picture) const;
  // Decodes a new picture now, so that a damaged one is refused. One that has been seen before, as in an agent's
  // history, is decoded only if the engine has lost it.
  PromptPicture prepare(const Picture& picture, int position);

 private:
  ImageSize size_of(const Picture& picture) const;

  std::string tower_key_;
  PictureLimits limits_;
  std::counting_semaphore<> decoders_{2};  // Each may take hundreds of megabytes.
  std::mutex mutex_;
  std::unordered_set<uint64_t> sound_;
};

}  // namespace pergola::server

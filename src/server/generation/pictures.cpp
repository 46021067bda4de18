#include "server/generation/pictures.h"

#include <openssl/evp.h>
#include <spdlog/spdlog.h>

#define XXH_INLINE_ALL
#define XXH_NO_XXH3
#include <xxhash.h>

namespace pergola::server {
namespace {

constexpr size_t max_sound_pictures = 65536;

template <typename Action>
auto blaming(const Picture& picture, const Action& action) {
  try {
    return action();
  } catch (const Error& error) {
    throw RequestError(picture.field, picture.field + ": " + error.what());
  }
}

}  // namespace

void open_tower(ModelFiles& files, const VisionSettings& settings) {
  if (!settings.enabled) return;
  const bool is_named = !settings.tower_location.empty();
  try {
    std::unique_ptr<TowerWeights> tower =
        is_named ? open_gguf_tower(settings.tower_location) : files.trunk->find_tower();
    const int hidden_size = files.trunk->config().hidden_size;
    if (tower && tower->config.output_size != hidden_size) {
      fail("the vision tower from {} is for a model of hidden size {}, and {} has {}", tower->origin,
           tower->config.output_size, files.trunk->name(), hidden_size);
    }
    files.tower = std::move(tower);
    files.picture_tokens = settings.limits.max_tokens;
  } catch (const Error& error) {
    if (is_named) throw;
    spdlog::warn("the model will not see pictures: {}", error.what());
  }
}

std::shared_ptr<const std::string> decode_base64(std::string_view text) {
  std::string clean(text);
  std::erase_if(clean, [](unsigned char letter) { return letter <= ' '; });
  for (char& letter : clean) letter = letter == '-' ? '+' : letter == '_' ? '/' : letter;
  clean.resize(clean.find_last_not_of('=') + 1);
  const size_t size = clean.size() * 3 / 4;
  clean.resize(round_up<size_t>(clean.size(), 4), 'A');
  std::string bytes(clean.size() / 4 * 3, '\0');
  const int written =
      EVP_DecodeBlock(reinterpret_cast<unsigned char*>(bytes.data()),
                      reinterpret_cast<const unsigned char*>(clean.data()), static_cast<int>(clean.size()));
  bytes.resize(written < 0 ? 0 : size);
  return std::make_shared<std::string>(std::move(bytes));
}

ImageSize PictureReader::size_of(const Picture& picture) const {
  return blaming(picture, [&] {
    if (!picture.file) fail("Pergola fetches no addresses or files; send the picture itself, in base64");
    if (picture.file->empty()) fail("the picture is empty, or is not in base64");
    return fit_picture(measure_picture(*picture.file), limits_);
  });
}

int PictureReader::token_count(const Picture& picture) const {
  const ImageSize size = size_of(picture);
  return size.width / cell_side * (size.height / cell_side);
}

PromptPicture PictureReader::prepare(const Picture& picture, int position) {
  const ImageSize size = size_of(picture);
  // Cache files outlive this tower and these limits.
  const uint64_t seed = XXH64(tower_key_.data(), tower_key_.size(), random_bits(size.width, size.height));
  const uint64_t hash = XXH64(picture.file->data(), picture.file->size(), seed);
  PromptPicture prepared = {
      position, size.height / cell_side, size.width / cell_side, hash,
      [file = picture.file, size] { return std::make_shared<const Image>(read_picture(*file, size)); }};
  if (const std::scoped_lock lock(mutex_); sound_.contains(hash)) return prepared;

  decoders_.acquire();
  const std::shared_ptr<void> release(nullptr, [this](void*) { decoders_.release(); });
  prepared.pixels = [image = blaming(picture, prepared.pixels)] { return image; };
  const std::scoped_lock lock(mutex_);
  if (sound_.size() == max_sound_pictures) sound_.clear();
  sound_.insert(hash);
  return prepared;
}

}  // namespace pergola::server

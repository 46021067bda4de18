#include "engine/picture_encoder.h"

#include <algorithm>

#include "core/error.h"

namespace pergola {
namespace {

// Other streams stand still for about this long at a time.
constexpr std::chrono::milliseconds slice_time{25};
constexpr size_t remembered_bytes = size_t{512} << 20;

}  // namespace

std::shared_ptr<PictureEncoding> PictureEncoder::find(const PromptPicture& picture) {
  const auto shows_it = [&](const std::shared_ptr<PictureEncoding>& encoding) {
    return encoding && encoding->picture.content_hash == picture.content_hash &&
           encoding->picture.rows == picture.rows && encoding->picture.columns == picture.columns;
  };
  if (std::shared_ptr<PictureEncoding> current = current_.lock(); shows_it(current)) return current;
  const auto found = std::ranges::find_if(recent_, shows_it);
  if (found == recent_.end()) return std::make_shared<PictureEncoding>(picture);
  std::rotate(found, found + 1, recent_.end());
  return recent_.back();
}

void PictureEncoder::advance(const std::shared_ptr<PictureEncoding>& wanted) {
  std::shared_ptr<PictureEncoding> encoding = current_.lock();
  try {
    if (!encoding) {
      current_ = encoding = wanted;
      if (tower_ == nullptr) fail("this model has no vision tower, so it cannot see pictures");
      encoding->pixels = std::async(std::launch::async, std::exchange(encoding->picture.pixels, nullptr));
    }
    work_on(*encoding);
  } catch (const DeviceError&) {
    throw;
  } catch (const std::exception& error) {
    encoding->error = error.what();
  }
  if (!encoding->is_done()) return;
  current_.reset();
  if (encoding->error.empty()) remember(std::move(encoding));
}

void PictureEncoder::work_on(PictureEncoding& encoding) {
  if (encoding.pixels.valid()) {
    if (encoding.pixels.wait_for(slice_time) == std::future_status::timeout) return;
    std::shared_ptr<const Image> image = encoding.pixels.get();
    const PromptPicture& picture = encoding.picture;
    if (image->size != ImageSize{picture.columns * cell_side, picture.rows * cell_side}) {
      fail("a picture's size does not match its {} by {} tokens", picture.rows, picture.columns);
    }
    tower_->start(std::move(image));
  }
  if (tower_->advance(slice_time)) encoding.embeddings = tower_->take_embeddings();
}

void PictureEncoder::remember(std::shared_ptr<PictureEncoding> encoding) {
  ++encoded_count_;
  recent_.push_back(std::move(encoding));
  size_t bytes = 0;
  const auto newest_too_many = std::find_if(recent_.rbegin(), recent_.rend(), [&](const auto& kept) {
    return (bytes += kept->embeddings.size() * sizeof(float)) > remembered_bytes;
  });
  recent_.erase(recent_.begin(), newest_too_many.base());
}

bool PictureEncoder::warm_up() {
  try {
    return tower_ != nullptr && tower_->load_more();
  } catch (const DeviceError&) {
    throw;
  } catch (const std::exception&) {
    return false;  // The first picture meets the same fault, and reports it.
  }
}

}  // namespace pergola

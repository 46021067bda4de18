#include "model/record.h"

namespace pergola {

void Record::append(const Extent& extent) {
  if (extent.bytes > 0) extents_.push_back(extent);
}

size_t Record::byte_count() const {
  size_t bytes = 0;
  for (const Extent& extent : extents_) bytes += extent.bytes;
  return bytes;
}

void Record::clear() const {
  for (const Extent& extent : extents_) extent.backend->clear(extent.memory, extent.bytes);
}

void Record::copy_from(const Record& source) const {
  for (size_t index = 0; index < extents_.size(); ++index) {
    const Extent& extent = extents_[index];
    extent.backend->copy(extent.memory, source.extents_[index].memory, extent.bytes);
  }
}

void Record::upload(std::span<const std::byte> source) const {
  for (const Extent& extent : extents_) {
    extent.backend->upload(extent.memory, source.first(extent.bytes));
    source = source.subspan(extent.bytes);
  }
}

void Record::download(std::span<std::byte> destination) const {
  for (const Extent& extent : extents_) {
    extent.backend->download(destination.first(extent.bytes), extent.memory);
    extent.backend->wait();
    destination = destination.subspan(extent.bytes);
  }
}

}  // namespace pergola

#include "convert/stream.h"

#include <algorithm>

#include "convert/algebra.h"

namespace pergola::convert {

Stream::Stream(Arithmetic& arithmetic, Home home, Shape shape)
    : arithmetic_(&arithmetic),
      home_(home),
      shape_(shape),
      memory_(home == Home::device ? arithmetic.allocate(shape.byte_count())
                                   : Memory(new std::byte[shape.byte_count()], std::default_delete<std::byte[]>())) {}

Stream::Stream(Arithmetic& arithmetic, Home home, const Checkpoint& model, std::span<const Token> tokens, size_t length)
    : Stream(arithmetic, home, {tokens.size() / length, length, static_cast<size_t>(model.config().hidden_size)}) {
  const Matrix embedding = model.matrix("embed_tokens");
  const size_t token_bytes = embedding.byte_count() / embedding.outputs;
  std::vector<std::byte> bytes(length * token_bytes);
  const Matrix gathered{
      .type = embedding.type, .outputs = static_cast<int>(length), .inputs = embedding.inputs, .bytes = bytes};
  Grid values = zeros(arithmetic, length, shape_.width);
  for (size_t index = 0; index < shape_.rows; ++index) {
    for (size_t token = 0; token < length; ++token) {
      read_bytes(embedding, tokens[index * length + token] * token_bytes,
                 std::span(bytes).subspan(token * token_bytes, token_bytes));
    }
    load_weights(arithmetic, gathered, 0, values);
    set_row(index, values);
  }
}

Stream Stream::copy() const {
  Stream result(*arithmetic_, home_, shape_);
  for (size_t index = 0; index < shape_.rows; ++index) result.set_row(index, row(index));
  return result;
}

Grid Stream::tokens(size_t first, size_t count) const {
  float* start = reinterpret_cast<float*>(memory_.get()) + first * shape_.width;
  if (home_ == Home::host) return to_device(*arithmetic_, {start, count * shape_.width}, count);
  return {count, shape_.width, Memory(reinterpret_cast<std::byte*>(start), [](std::byte*) {})};
}

void Stream::set_row(size_t index, ConstView values) {
  if (home_ == Home::device) return arithmetic_->combine(row(index).view(), 0, Terms(1, values));
  const size_t bytes = shape_.byte_count() / shape_.rows;
  arithmetic_->download({memory_.get() + index * bytes, bytes}, reinterpret_cast<const std::byte*>(values.data));
}

void Stream::read(size_t offset, std::span<std::byte> destination) const {
  if (home_ == Home::device) return arithmetic_->download(destination, memory_.get() + offset);
  std::copy_n(memory_.get() + offset, destination.size(), destination.data());
}

void Stream::write(std::span<const std::byte> all) {
  if (home_ == Home::device) return arithmetic_->upload(memory_.get(), all);
  std::ranges::copy(all, memory_.get());
}

}  // namespace pergola::convert

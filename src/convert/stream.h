#pragma once

#include <span>

#include "convert/device.h"
#include "core/numeric.h"
#include "formats/checkpoint.h"

namespace pergola::convert {

// The residuals of rows of tokens between two blocks: [row][token][hidden].
class Stream {
 public:
  struct Shape {
    size_t rows = 0;
    size_t length = 0;
    size_t width = 0;

    size_t token_count() const { return rows * length; }
    size_t byte_count() const { return token_count() * width * sizeof(float); }
  };

  Stream(Arithmetic& arithmetic, Home home, Shape shape);
  // The embeddings of `tokens`, in rows of `length`.
  Stream(Arithmetic& arithmetic, Home home, const Checkpoint& model, std::span<const Token> tokens, size_t length);
  Stream copy() const;

  const Shape& shape() const { return shape_; }

  // On the device, as [token][hidden]. It may be the stream's own memory.
  Grid tokens(size_t first, size_t count) const;
  Grid row(size_t index) const { return tokens(index * shape_.length, shape_.length); }
  // `values` have no gaps.
  void set_row(size_t index, ConstView values);

  void read(size_t offset, std::span<std::byte> destination) const;
  void write(std::span<const std::byte> all);

 private:
  Arithmetic* arithmetic_;
  Home home_;
  Shape shape_;
  Memory memory_;
};

}  // namespace pergola::convert

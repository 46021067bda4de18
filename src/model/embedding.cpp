#include "model/embedding.h"

#include <algorithm>
#include <utility>

#include "backend/layout.h"

namespace pergola {
namespace {

constexpr size_t recent_count = 251;
constexpr size_t rows_per_task = 16;

}  // namespace

Embedding::Embedding(Matrix matrix, int thread_count)
    : matrix_(std::move(matrix)),
      threads_(thread_count),
      recent_tokens_(recent_count, -1),
      recent_rows_(recent_count * matrix_.inputs) {}

void Embedding::fill(std::span<const RowInput> inputs, std::span<float> rows) {
  const size_t width = matrix_.inputs;
  const bool few = inputs.size() <= max_decode_rows;
  const auto fill_row = [&](size_t index) {
    const RowInput& input = inputs[index];
    const std::span<float> row = rows.subspan(index * width, width);
    if (input.embedding != nullptr) {
      std::copy_n(input.embedding, width, row.begin());
    } else if (few) {
      std::ranges::copy(remembered(input.token), row.begin());
    } else {
      decode_row(matrix_, input.token, row);
    }
  };
  if (few) {
    for (size_t index = 0; index < inputs.size(); ++index) fill_row(index);
    return;
  }
  threads_.for_each(divide_up(inputs.size(), rows_per_task), [&](size_t task, int /*thread*/) {
    const size_t end = std::min(inputs.size(), (task + 1) * rows_per_task);
    for (size_t index = task * rows_per_task; index < end; ++index) fill_row(index);
  });
}

std::span<const float> Embedding::remembered(Token token) {
  const size_t place = token % recent_count;
  const std::span<float> row = std::span(recent_rows_).subspan(place * matrix_.inputs, matrix_.inputs);
  if (std::exchange(recent_tokens_[place], token) != token) decode_row(matrix_, token, row);
  return row;
}

}  // namespace pergola

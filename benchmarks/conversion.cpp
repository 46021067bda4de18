// conversion_benchmark                        times the converter's arithmetic on one thread.
// conversion_benchmark SOURCE TEXT MODEL...   gives each model's mean KL from SOURCE, on TEXT in rows of 512 tokens.
#include <fmt/format.h>

#include <cmath>
#include <ctime>
#include <random>

#include "convert/block_runner.h"
#include "convert/blocks.h"
#include "convert/quantizer.h"
#include "core/mapped_file.h"
#include "text/tokenizer.h"

namespace {

using namespace pergola;
using namespace pergola::convert;

// Processor time, which other programs on the machine disturb less than the clock's.
template <typename Work>
double microseconds(const Work& work) {
  const std::clock_t start = std::clock();
  work();
  return 1e6 * static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC;
}

Grid gaussian(size_t rows, size_t columns) {
  std::mt19937 generator(1);
  std::normal_distribution<float> normal;
  Grid grid(rows, columns);
  for (float& value : grid.values) value = normal(generator);
  return grid;
}

void time_arithmetic() {
  const auto arithmetic = make_cpu_arithmetic(1);
  const Grid weights = gaussian(256, 256);
  const Matrix matrix{.outputs = 256, .inputs = 256, .bytes = std::as_bytes(std::span(weights.values))};
  fmt::print("bits  us/weight  error over the bound\n");
  for (const int rate : {3, 4, 5, 6, 7, 8, 10, 12, 14, 16}) {
    OwnedMatrix result;
    const double time = microseconds([&] { result = quantize(*arithmetic, {matrix, rate}); });
    std::vector<float> errors = decode_matrix(result.matrix);
    add_scaled(-1, weights.values.data(), errors.size(), errors.data());
    fmt::print("{:4}  {:9.2f}  {:.3f}\n", rate / 2.0, time / static_cast<double>(errors.size()),
               std::ldexp(dot(errors, errors) / dot(weights.values, weights.values), rate));
  }
  const Grid inputs = gaussian(1024, 4096);
  Grid sum(4096, 4096);
  const double time = microseconds(
      [&] { arithmetic->multiply_add(1, inputs.view().transposed(), inputs.view(), sum.view(), Triangle::both); });
  fmt::print("products: {:.0f} GFLOP/s\n", 2e-3 * 1024 * 4096 * 4096 / time);
}

void compare(const char* source_location, const char* text, std::span<char*> locations) {
  constexpr int length = 512;
  const auto source = open_checkpoint(source_location);
  const Tokenizer tokenizer(source->read_text_assets().vocabulary);
  const std::vector<Token> tokens = tokenizer.encode(MappedFile(text).text());
  const int head = block_count(source->config());
  const auto final_stream = [&](const Checkpoint& model) {
    Grid stream = embed(model, tokens, length);
    for (int block = 0; block < head; ++block) BlockRunner(model, block, length, 0).advance(stream);
    return stream;
  };
  const Grid reference = final_stream(*source);
  BlockRunner source_head(*source, head, length, 0);
  for (const char* location : locations) {
    const auto model = open_checkpoint(location);
    const Grid stream = final_stream(*model);
    BlockRunner model_head(*model, head, length, 0);
    const std::vector<double> means = divergences(source_head, reference, model_head, {&stream, 1}, 0,
                                                  source->config().hidden_size, tokenizer.size());
    fmt::print("{:.5f} on {} tokens  {}\n", means.front(), stream.rows * length, location);
  }
}

}  // namespace

int main(int count, char** arguments) {
  if (count < 4) {
    time_arithmetic();
  } else {
    compare(arguments[1], arguments[2], {arguments + 3, arguments + count});
  }
}

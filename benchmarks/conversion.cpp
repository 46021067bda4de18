// Times the converter's arithmetic on one thread.
#include <fmt/format.h>

#include <cmath>
#include <ctime>
#include <random>

#include "convert/quantizer.h"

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

}  // namespace

int main() { time_arithmetic(); }

#pragma once

#include <optional>
#include <random>
#include <span>
#include <vector>

#include "backend/harness.h"
#include "convert/algebra.h"
#include "convert/device.h"
#include "convert/vectors.h"

namespace pergola::convert {

// Floats by rows in host memory, zero at first.
struct Table {
  Table(size_t row_count, size_t column_count) : rows(row_count), columns(column_count), values(rows * columns) {}

  float* operator[](size_t row) { return values.data() + row * columns; }
  const float* operator[](size_t row) const { return values.data() + row * columns; }
  std::span<float> span(size_t row) { return {(*this)[row], columns}; }

  size_t rows, columns;
  std::vector<float> values;
};

inline Table gaussian(size_t rows, size_t columns, unsigned seed, float rms = 1) {
  std::mt19937 generator(seed);
  std::normal_distribution<float> normal(0, rms);
  Table table(rows, columns);
  for (float& value : table.values) value = normal(generator);
  return table;
}

// In squares.
inline double relative_error(const Table& expected, Table actual) {
  add_scaled(-1, expected.values.data(), actual.values.size(), actual.values.data());
  return dot(actual.values, actual.values) / dot(expected.values, expected.values);
}

// For suites that are named in ON_EVERY_BACKEND.
class DeviceTest : public testing::BackendTest {
 protected:
  const Device& device() {
    if (!device_) device_.emplace(std::vector<DeviceChoice>{{kind()}}, 1);
    return *device_;
  }
  Arithmetic& arithmetic() { return device().arithmetic(); }

  Grid put(const Table& table) { return to_device(arithmetic(), table.values, table.rows); }
  Table get(ConstView view) {
    Table table(view.rows, view.columns);
    table.values = to_host(arithmetic(), view);
    return table;
  }

  Table product(ConstView left, ConstView right) {
    Grid result = zeros(arithmetic(), left.rows, right.columns);
    arithmetic().multiply_add(1, left, right, result, Triangle::both);
    return get(result);
  }

 private:
  std::optional<Device> device_;
};

}  // namespace pergola::convert

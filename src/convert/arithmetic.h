#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>

#include "backend/device.h"
#include "convert/grid.h"
#include "formats/tensor_type.h"

namespace pergola::convert {

enum class Triangle : uint8_t { both, upper };

// Triangles up to this size are done by row operations, and all the rest by products.
inline constexpr size_t leaf_rows = 64;

// A device's memory, and all of a conversion's heavy arithmetic outside the model itself. Calls take effect in order,
// and may return before they do. Results depend on the arguments and the kind of device alone, never on the number of
// threads, the size of the memory or timing.
class Arithmetic {
 public:
  virtual ~Arithmetic() = default;

  // Memory ------------------------------------------------------------------------------------------------------------

  // Zeroed. It must not outlive this.
  virtual Memory allocate(size_t bytes) = 0;
  // The host's side of each is done with on return.
  virtual void upload(std::byte* destination, std::span<const std::byte> source) = 0;
  virtual void download(std::span<std::byte> destination, const std::byte* source) = 0;
  virtual void wait() = 0;
  // Leaves so much of the capacity to a back end, for as long as the result lives.
  virtual std::shared_ptr<void> set_aside(size_t bytes) = 0;

  // Calls body(index, arithmetic) for each index below `count`, perhaps from several threads at once: for pieces of
  // work that are too small to fill the device alone.
  virtual void for_each(size_t count, const std::function<void(size_t, Arithmetic&)>& body) {
    for (size_t index = 0; index < count; ++index) body(index, *this);
  }

  // Value by value ----------------------------------------------------------------------------------------------------

  // From rows of F32, F16 or BF16 that follow one another.
  virtual void widen(TensorType type, const std::byte* source, View target) = 0;
  // To such rows of F16.
  virtual void narrow(ConstView source, std::byte* target) = 0;

  // target = kept * target + terms, where nothing is kept of any value if `kept` is 0.
  virtual void combine(View target, float kept, const Terms& terms) = 0;
  // Adds the terms of each row of the first view to that row's sum, in double precision.
  virtual void add_row_sums(const Terms& terms, double* sums) = 0;
  virtual void exponentiate(View values) = 0;
  // To the nearest multiples of `step`.
  virtual void round(View values, float step) = 0;

  // Of views that are not transposed, with the exceptions that are named ----------------------------------------------

  // Of each row.
  virtual void log_softmax(View values) = 0;
  // Copies the upper triangle to the lower.
  virtual void mirror(View square) = 0;
  // Multiplies by EXL3's Hadamard matrix from both sides, which is its own inverse.
  virtual void rotate(View values) = 0;

  // sum += factor * left * right, in true fp32. `left` may be transposed. With Triangle::upper, what lies below the
  // diagonal becomes meaningless. The sum has a multiple of 16 rows and of 64 columns, and every row of the three
  // starts and ends at a multiple of 16 bytes.
  virtual void multiply_add(float factor, ConstView left, ConstView right, View sum, Triangle wanted) = 0;
  // sum += left^T * right, for multiples of 128 columns. It may round its inputs to BF16, whose errors average out over
  // many tokens and leave a Hessian positive.
  virtual void add_token_products(ConstView left, ConstView right, View sum, Triangle wanted) = 0;

  // The leaves of `factorize` and `solve`, in algebra.h. A pivot that is not positive leaves NaN on the diagonal.
  virtual void factorize_leaf(View square) = 0;
  virtual void solve_leaf(ConstView triangle, View values) = 0;

  // Finds the mul1 tiles that are nearest to a band of 16 rows, and replaces the band with their values.
  virtual void encode(int half_bits, View band, std::byte* tiles) = 0;
};

// On a GPU it takes at most `capacity` bytes.
std::unique_ptr<Arithmetic> make_arithmetic(const BackendOptions& device, size_t capacity = SIZE_MAX);

namespace cpu {
std::unique_ptr<Arithmetic> make_arithmetic(int thread_count);
}
namespace cuda {
std::unique_ptr<Arithmetic> make_arithmetic(int index, size_t capacity);
}

}  // namespace pergola::convert

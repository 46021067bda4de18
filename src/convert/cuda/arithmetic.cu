#include <algorithm>
#include <vector>

#include "convert/cuda/kernels.cuh"
#include "convert/cuda/memory_pool.cuh"
#include "formats/trellis.h"

namespace pergola::convert::cuda {
namespace {

using pergola::cuda::Card;

// Streams that work side by side in `for_each`.
constexpr int lane_count = 6;

// A slow card may have a whole matrix in its queue.
constexpr double deadline_seconds = 900;

class CudaArithmetic final : public Arithmetic {
 public:
  // `history_limit` bounds the search's scratch memory.
  CudaArithmetic(int index, std::shared_ptr<MemoryPool> pool, size_t history_limit)
      : index_(index),
        card_({.kind = DeviceKind::cuda,
               .index = index,
               .dependent_launch = false,
               .deadline_seconds = deadline_seconds}),
        copier_(card_),
        pool_(std::move(pool)),
        history_limit_(history_limit) {
    const std::span<const float> values = codebook_values(Codebook::mul1);
    const std::vector<__half> halves(values.begin(), values.end());
    codebook_ = take(halves.size() * sizeof(__half));
    upload(codebook_.get(), std::as_bytes(std::span(halves)));
  }
  ~CudaArithmetic() override { cudaStreamSynchronize(stream_); }

  Memory allocate(size_t bytes) override {
    Memory memory = take(bytes);
    check(cudaMemsetAsync(memory.get(), 0, bytes, stream_), "clearing memory");
    return memory;
  }
  void upload(std::byte* destination, std::span<const std::byte> source) override {
    copier_.upload(destination, source);
  }
  void download(std::span<std::byte> destination, const std::byte* source) override {
    copier_.download(destination, source);
  }
  void wait() override { card_.wait(); }
  std::shared_ptr<void> set_aside(size_t bytes) override { return pool_->set_aside(card_, bytes); }

  void for_each(size_t count, const std::function<void(size_t, Arithmetic&)>& body) override {
    if (count <= 1) return Arithmetic::for_each(count, body);
    wait();
    while (lanes_.size() < lane_count) {
      lanes_.push_back(std::make_unique<CudaArithmetic>(index_, pool_, history_limit_ / 2));
    }
    ThreadPool(lane_count).for_each(count, [&](size_t index, int thread) {
      body(index, *lanes_[thread]);
      lanes_[thread]->wait();
    });
  }

  void widen(TensorType type, const std::byte* source, View target) override {
    cuda::widen(queue(), type, source, target);
  }
  void narrow(ConstView source, std::byte* target) override { cuda::narrow(queue(), source, target); }
  void combine(View target, float kept, const Terms& terms) override { cuda::combine(queue(), target, kept, terms); }
  void add_row_sums(const Terms& terms, double* sums) override { cuda::add_row_sums(queue(), terms, sums); }
  void exponentiate(View values) override { cuda::exponentiate(queue(), values); }
  void round(View values, float step) override { cuda::round(queue(), values, step); }
  void log_softmax(View values) override { cuda::log_softmax(queue(), values); }
  void mirror(View square) override { cuda::mirror(queue(), square); }
  void rotate(View values) override { cuda::rotate(queue(), values); }
  void factorize_leaf(View square) override { cuda::factorize_leaf(queue(), square); }
  void solve_leaf(ConstView triangle, View values) override { cuda::solve_leaf(queue(), triangle, values); }

  void multiply_add(float factor, ConstView left, ConstView right, View sum, Triangle wanted) override {
    cuda::multiply_add(queue(), factor, left, right, sum, wanted);
  }

  void add_token_products(ConstView left, ConstView right, View sum, Triangle wanted) override {
    const Memory first = packed(left);
    const Memory second = left.data == right.data && left.columns == right.columns ? nullptr : packed(right);
    cuda::add_token_products(queue(), first.get(), second ? second.get() : first.get(), left.rows, sum, wanted);
  }

  void encode(int half_bits, View band, std::byte* tiles) override {
    const size_t bytes = std::clamp(history_limit_, tile_history_bytes(half_bits),
                                    useful_history_bytes(queue(), half_bits, band.columns / trellis_tile_side));
    cuda::encode(queue(), half_bits, reinterpret_cast<const __half*>(codebook_.get()), band, tiles,
                 {take(bytes).get(), bytes});
  }

 private:
  const Queue& queue() const { return card_.select(); }
  Memory take(size_t bytes) { return pool_->allocate(card_, bytes); }

  Memory packed(ConstView side) {
    Memory memory = take(packed_bytes(side));
    pack_tokens(queue(), side, memory.get());
    return memory;
  }

  int index_;
  Card card_;
  cudaStream_t stream_ = card_.select().stream;
  pergola::cuda::HostCopier copier_;
  std::shared_ptr<MemoryPool> pool_;
  size_t history_limit_;
  Memory codebook_;
  std::vector<std::unique_ptr<CudaArithmetic>> lanes_;
};

}  // namespace

std::unique_ptr<Arithmetic> make_arithmetic(int index, size_t capacity) {
  check(cudaSetDevice(index), "starting");
  return std::make_unique<CudaArithmetic>(index, std::make_shared<MemoryPool>(index, capacity), capacity / 10);
}

}  // namespace pergola::convert::cuda

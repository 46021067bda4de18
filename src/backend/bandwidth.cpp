#include "backend/bandwidth.h"

#include <algorithm>
#include <atomic>
#include <chrono>

#include "core/huge_pages.h"
#include "core/thread_pool.h"

namespace pergola {
namespace {

double measure_host_bandwidth(int thread_count) {
  constexpr size_t piece_words = size_t{1} << 19;
  constexpr size_t piece_count = 128;
  constexpr size_t line_words = 8;
  constexpr size_t lead_words = 512;  // The hardware's own prefetching leaves memory partly idle.
  ThreadPool pool(thread_count);
  const auto words = std::make_unique_for_overwrite<uint64_t[]>(piece_words * piece_count + lead_words);
  prefer_huge_pages(reinterpret_cast<std::byte*>(words.get()), sizeof(uint64_t) * piece_words * piece_count);
  pool.for_each(piece_count, [&](size_t piece, int) { std::fill_n(&words[piece * piece_words], piece_words, piece); });

  double best = 0;
  std::atomic<uint64_t> total = 0;
  for (int pass = 0; pass < 3; ++pass) {
    const auto start = std::chrono::steady_clock::now();
    pool.for_each(piece_count, [&](size_t piece, int) {
      const uint64_t* first = &words[piece * piece_words];
      uint64_t sum = 0;
      // Memory comes in whole lines, so a word of each is enough.
      for (size_t word = 0; word < piece_words; word += line_words) {
        __builtin_prefetch(first + word + lead_words, 0, 2);
        sum += first[word];
      }
      total += sum;
    });
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    best = std::max(best, sizeof(uint64_t) * piece_words * piece_count / elapsed.count());
  }
  return best;
}

}  // namespace

double measure_bandwidth(const BackendOptions& options) {
  return options.kind == DeviceKind::cpu ? measure_host_bandwidth(options.thread_count)
                                         : cuda::measure_bandwidth(options.index);
}

}  // namespace pergola

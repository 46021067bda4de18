// Times a chain of the 9B's feed-forward blocks in each weight format, through the back-end seam.
//
//   matrices_benchmark cuda|cpu ROWS[,ROWS...] [FORMAT...]     FORMAT: exl3-4.0, exl3-4.0-mcg, q4_k, ...
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <chrono>

#include "backend/footprint.h"
#include "core/strings.h"
#include "formats/blocks.h"
#include "formats/synthetic.h"

namespace pergola {
namespace {

// Enough weights that none are still in a cache when their turn comes again.
constexpr int block_count = 16;

class Chain {
 public:
  Chain(DeviceKind kind, const std::string& format, int max_rows) : backend_(make_backend({.kind = kind})) {
    const auto checkpoint = open_synthetic(fmt::format("synthetic:9b:{}:layers={}", format, block_count));
    std::vector<std::vector<Matrix>> lists;
    for (int i = 0; i < block_count; ++i) {
      const auto matrix = [&](const char* name) {
        return checkpoint->matrix(fmt::format("layers.{}.mlp.{}_proj", i, name));
      };
      lists.push_back({matrix("gate"), matrix("up")});
      lists.push_back({matrix("down")});
    }
    const WorkspaceShape shape = {checkpoint->config(), 1, max_rows, 4, 256, {}, false};
    const std::vector<float> ones(shape.config.hidden_size, 1);
    size_t bytes = footprint(kind, shape) + std::span(ones).size_bytes();
    for (const auto& list : lists) bytes += footprint(kind, list);
    backend_->reserve(bytes, shape);
    ones_ = backend_->allocate(std::span(ones).size_bytes());
    backend_->upload(ones_, std::as_bytes(std::span(ones)));
    for (const auto& list : lists) {
      projections_.push_back(backend_->load(list));
      for (const Matrix& matrix : list) {
        weight_bytes += static_cast<double>(matrix.byte_count());
        weight_count += static_cast<double>(matrix.inputs) * matrix.outputs;
      }
    }
  }

  double median_seconds(int row_count) {
    const StepKind kind = row_count > max_decode_rows ? StepKind::prefill : StepKind::decode;
    const int run_rows = kind == StepKind::prefill ? row_count : max_tree_rows;
    const std::vector<Row> rows(row_count);
    std::vector<Run> runs;
    for (int first = 0; first < row_count; first += run_rows) {
      runs.push_back({first / run_rows, first, std::min(run_rows, row_count - first)});
    }
    std::vector<double> times;
    for (int i = 0; i < (kind == StepKind::prefill ? 5 : 21); ++i) {
      const std::span<float> embeddings = backend_->begin({kind, runs, rows});
      for (size_t j = 0; j < embeddings.size(); ++j) embeddings[j] = static_cast<int8_t>(random_bits(1, j)) / 64.0F;
      const auto start = std::chrono::steady_clock::now();
      backend_->run(0, [&] { queue_ops(); });
      backend_->wait();
      times.push_back(std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
    }
    std::ranges::sort(times);
    return times[times.size() / 2];
  }

  double weight_bytes = 0;
  double weight_count = 0;

 private:
  void queue_ops() {
    backend_->embed();
    for (size_t i = 0; i < projections_.size(); i += 2) {
      backend_->normalize(i == 0 ? nullptr : projections_[i - 1].get(), reinterpret_cast<float*>(ones_),
                          *projections_[i]);
      backend_->project(*projections_[i]);
      backend_->activate(*projections_[i], *projections_[i + 1]);
      backend_->project(*projections_[i + 1]);
    }
  }

  std::unique_ptr<Backend> backend_;
  std::vector<std::unique_ptr<Projection>> projections_;
  std::byte* ones_ = nullptr;
};

}  // namespace
}  // namespace pergola

int main(int count, char** arguments) {
  using namespace pergola;
  if (count < 3) return fmt::print("usage: matrices_benchmark cuda|cpu ROWS[,ROWS...] [FORMAT...]\n"), 2;
  const DeviceKind kind = std::string_view(arguments[1]) == "cuda" ? DeviceKind::cuda : DeviceKind::cpu;
  std::vector<int> row_counts;
  for (const auto& text : split(arguments[2], ',')) row_counts.push_back(std::stoi(std::string(text)));
  std::vector<std::string> formats(arguments + 3, arguments + count);
  if (formats.empty()) {
    for (const TensorType type : block_types()) formats.push_back(lower_case(tensor_type_name(type)));
    std::erase(formats, "f32");
    for (const char* rate : {"2", "2.5", "3", "3.5", "4", "5", "6", "8", "4-mcg"})
      formats.push_back(fmt::format("exl3-{}", rate));
  }
  fmt::print("Synthetic weights. Up to {} rows: GB/s of weights. Above: TFLOP/s.\n{:12}{:8}\n", max_decode_rows, "rows",
             fmt::join(row_counts, ""));
  for (const std::string& format : formats) {
    Chain chain(kind, format, std::ranges::max(row_counts));
    fmt::print("{:12}", format);
    for (const int rows : row_counts) {
      const double work = rows > max_decode_rows ? 2e-12 * chain.weight_count * rows : 1e-9 * chain.weight_bytes;
      fmt::print("{:8.0f}", work / chain.median_seconds(rows));
    }
    fmt::print("\n");
  }
}

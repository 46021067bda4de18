// Times one attention layer's kernels on a GPU, from the products to the operand, on random data.
//
//   attention_benchmark [CASE]...    with CASE as SHAPE:KEY_BITS,VALUE_BITS:DEPTH:ROWS[xSEQUENCES], like
//   27b:6,4:65536:5
//
// More than 16 rows make a prefill. A graph runs the layers between stand-ins for matrix kernels, each on a cache of
// its own, so that long caches come from memory rather than from L2. Set BASELINE=1 for the code that cards before
// Hopper run.

#include "backend/cuda/attention/attention.cuh"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <numeric>
#include <string>
#include <vector>

#include "backend/cuda/attention/scratch.h"
#include "core/error.h"
#include "core/numeric.h"
#include "kernel_timing.cuh"

namespace pergola::cuda {
namespace {

constexpr int layer_count = 8;

struct Case {
  AttentionConfig config;
  KvFormat format;
  int depth = 0;
  int rows = 0;
  int sequences = 1;

  bool prefill() const { return rows > max_tree_rows; }
  int context() const { return std::max(depth + rows, 32768); }
};

Case parse_case(const char* text) {
  static const std::map<std::string, std::pair<int, int>> heads = {{"9b", {16, 4}}, {"27b", {24, 4}}, {"35b", {16, 2}}};
  Case parsed;
  char name[8] = {};
  const int fields = std::sscanf(text, "%7[^:]:%d,%d:%d:%dx%d", name, &parsed.format.key_bits,
                                 &parsed.format.value_bits, &parsed.depth, &parsed.rows, &parsed.sequences);
  if (fields < 5 || !heads.contains(name)) throw Error(std::string(text) + " is not a case like 27b:6,4:65536:5");
  parsed.config = {heads.at(name).first, heads.at(name).second, 256, true, {.dimensions = 64}};
  return parsed;
}

StepView make_step(const Case& test, timing::Arena& memory) {
  std::vector<DeviceRun> runs;
  std::vector<DeviceRow> rows;
  for (int run = 0; run < test.sequences; ++run) {
    runs.push_back({run, run * test.rows, test.rows, test.depth});
    for (int row = 0; row < test.rows; ++row) {
      const int position = test.depth + row;
      rows.push_back({{position, position, position}, 0, run, row - 1, row, (2U << row % max_tree_rows) - 1});
    }
  }
  const int pages_per_slot = divide_up(test.depth + test.rows, page_tokens);
  std::vector<int32_t> pages(test.sequences * pages_per_slot);
  std::iota(pages.begin(), pages.end(), 0);
  return {test.prefill() ? StepKind::prefill : StepKind::decode,
          test.sequences,
          test.sequences * test.rows,
          test.depth,
          memory.upload(runs),
          memory.upload(rows),
          memory.upload(pages),
          pages_per_slot};
}

AttentionCall make_call(const Case& test, timing::Arena& memory) {
  AttentionCall call = {make_step(test, memory), {test.config}, 1e-6F, test.context()};
  const int rows = round_up(call.step.row_count, 16);
  const int width = test.config.head_count * test.config.head_size;
  const int kv_width = test.config.kv_head_count * test.config.head_size;
  call.layer.query_norm = call.layer.key_norm = memory.upload(std::vector<float>(test.config.head_size, 1));
  call.layer.rotary_frequencies = memory.random<float>(test.config.rotary.dimensions / 2);
  call.layer.format = test.format;
  call.layer.pages.stride = layer_count * kv_page_bytes(test.config, test.format);
  // Random halves make finite values, scales and codes alike.
  const size_t cache_bytes = call.layer.pages.stride * test.sequences * call.step.pages_per_slot;
  call.layer.pages.base = reinterpret_cast<std::byte*>(memory.random<__half>(cache_bytes / 2));
  const auto product = [&](int outputs) {
    const int parts = test.prefill() ? 1 : 3;
    return ProductView{.sums = memory.random<__half>(size_t{2} * parts * rows * outputs),
                       .stride = outputs,
                       .part_count = parts,
                       .part_stride = rows * outputs,
                       .half_precision = test.prefill(),
                       .output_count = outputs,
                       .output_scales = memory.random<__half>(outputs),
                       .row_scales = memory.upload(std::vector<float>(rows, 1))};
  };
  call.queries = product(2 * width);
  call.keys = product(kv_width);
  call.values = product(kv_width);
  call.output = {.values = memory.zeros(sizeof(__half) * rows * width),
                 .group_scales = memory.zeros<float2>(rows * width / group_size),
                 .input_scales = memory.random<__half>(width),
                 .row_capacity = rows,
                 .group_count = width / group_size,
                 .form = test.prefill() ? OperandForm::plain : OperandForm::bytes};
  call.scratch = memory.zeros(AttentionScratch(test.config, test.format, call.context, call.step.kind, rows).bytes);
  return call;
}

double time_layer(const Queue& queue, const AttentionCall& call) {
  check(cudaDeviceSynchronize(), "making the data");
  return timing::time_between_stand_ins(
      queue, call.step.kind == StepKind::prefill ? 2 : 4 * layer_count, [&](int index) {
        AttentionCall layer = call;
        layer.layer.pages.base += index % layer_count * kv_page_bytes(call.layer.config, call.layer.format);
        attend(queue, layer);
      });
}

void run_cases(std::vector<const char*> cases) {
  if (cases.empty()) {
    cases = {"9b:16,16:500:1",  "27b:16,16:500:5",  "9b:16,16:500:1x8", "9b:16,16:65536:1",   "9b:6,4:65536:1",
             "27b:6,4:65536:1", "27b:6,4:65536:5",  "27b:6,4:65536:16", "27b:6,4:262144:1",   "35b:6,4:65536:1",
             "27b:16,16:0:512", "27b:16,16:0:4096", "27b:6,4:60000:40", "27b:6,4:28672:4096", "27b:16,16:28672:4096"};
  }
  Queue queue = timing::open_queue(std::getenv("BASELINE") == nullptr);
  cudaFuncAttributes code;
  check(cudaFuncGetAttributes(&code, timing::stand_in_kernel), "loading a kernel");
  queue.warp_groups = queue.dependent_launch && code.binaryVersion == 90 && code.ptxVersion == 90;
  for (const char* text : cases) {
    const Case test = parse_case(text);
    timing::Arena memory;
    const double microseconds = time_layer(queue, make_call(test, memory));
    const double bytes = 1.0 * kv_page_bytes(test.config, test.format) / page_tokens * test.depth * test.sequences;
    const double pairs = (test.depth + (test.rows + 1) / 2.0) * test.rows * test.sequences;
    std::printf("%-24s %9.1f us %6.0f GB/s %5.0f TFLOP/s\n", text, microseconds, bytes / microseconds / 1e3,
                4 * pairs * test.config.head_count * test.config.head_size / microseconds / 1e6);
  }
}

}  // namespace
}  // namespace pergola::cuda

int main(int count, char** arguments) {
  try {
    pergola::cuda::run_cases({arguments + 1, arguments + count});
  } catch (const pergola::Error& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}

#pragma once

#include <cstddef>
#include <vector>

#include "backend/backend.h"
#include "backend/cpu/attention/kernels.h"
#include "backend/cpu/rows.h"
#include "core/thread_pool.h"

namespace pergola::cpu {

class Attention {
 public:
  // Queries, keys and values are changed in place. With no `outputs`, only the cache is filled.
  struct Call {
    const Step& step;
    const AttentionLayer& layer;
    float epsilon;
    Rows queries, keys, values, outputs;
  };

  static size_t scratch_floats(const AttentionConfig& config, size_t rows);
  Attention(ThreadPool& pool, size_t rows, float* scratch);

  void begin_step() { turned_by_ = nullptr; }
  void attend(const Call& call);
  void settle(const Step& step, const AttentionLayer& first, int layer_count);

 private:
  // Some rows of a run, for one KV head.
  struct Task {
    const Run* run;
    int kv_head;
    int first_row;  // Within the run.
    int row_count;
    int split;
  };

  void find_turns(const Call& call);
  void fill_cache(const Call& call, const Task& task) const;
  void start_tile(const Call& call, const Task& task, AttentionTile& tile) const;
  void pass_block(const Call& call, const Task& task, int start, AttentionTile& tile) const;
  void run_task(const Call& call, const Task& task, AttentionTile& tile) const;
  void merge_splits(const Call& call, const Run& run, int row) const;
  void finish_head(const Call& call, int row, int head, float total) const;
  float* partial(const AttentionConfig& config, int row, int head, int split) const;

  ThreadPool& pool_;
  AttentionKernels kernels_ = attention_kernels();
  Rows turns_;
  const float* turned_by_ = nullptr;  // The frequencies for which `turns_` holds this step's rows.
  float* partials_;
  std::vector<Task> tasks_;
  std::vector<AttentionTile> tiles_;  // By thread.
};

}  // namespace pergola::cpu

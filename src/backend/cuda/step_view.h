#pragma once

#include <cstdint>

#include "backend/step.h"

namespace pergola::cuda {

struct alignas(16) DeviceRun {
  int32_t slot;
  int32_t first_row;
  int32_t row_count;
  int32_t length;
  uint8_t accepted[max_tree_rows];
  int32_t accepted_count;
  int32_t state_target;
};

struct alignas(16) DeviceRow {
  int32_t rotary_position[3];
  int32_t state_source;
  int32_t run;
  int32_t parent;      // Within the run, or -1.
  int32_t depth;       // The row is token length + depth of its sequence.
  uint32_t ancestors;  // In a decode step, bit i is set for the run's rows i on the path to this one, itself included.
};

// A step as kernels see it. Decode steps are recorded in graphs, so their launches may depend on the counts alone, and
// the arrays must be read on the device. Prefills are launched afresh.
struct StepView {
  StepKind kind = StepKind::decode;
  int run_count = 0;
  int row_count = 0;
  int prefill_length = 0;  // The one run's `length`, in a prefill.
  const DeviceRun* runs = nullptr;
  const DeviceRow* rows = nullptr;
  const int32_t* page_table = nullptr;  // [slot][pages_per_slot]
  int pages_per_slot = 0;
};

}  // namespace pergola::cuda

#pragma once

#include <filesystem>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "convert/arithmetic.h"
#include "convert/calibration.h"
#include "convert/source.h"

// The two passes through the model. Each has one block in memory at a time, and resumes from the work folder.
namespace pergola::convert {

struct Conversion {
  const ConvertOptions& options;
  const Source& source;
  const WorkFolder& work;
  Arithmetic& arithmetic;
  const Calibration& calibration;
  std::span<const Group> groups;

  // Calls step(block) for each block that `state` has not passed, saving it under `name` now and then, and at the end.
  void walk_blocks(const std::string& name, PassState& state, const std::function<void(int)>& step) const;
};

// For each group, the KL that errors like those of `bits` cause when it alone has them.
std::vector<double> measure_costs(const Conversion& conversion, double bits);

struct QuantizedModel {
  std::vector<std::filesystem::path> parts;
  double divergence = 0;  // On the held-out rows.
};

QuantizedModel quantize_model(const Conversion& conversion, std::span<const int> rates);

}  // namespace pergola::convert

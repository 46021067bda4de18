#pragma once

#include <filesystem>
#include <span>
#include <vector>

#include "convert/calibration.h"
#include "convert/source.h"

// The two passes through the model. Each has one block in memory at a time, and resumes from the work folder.
namespace pergola::convert {

struct Conversion {
  const ConvertOptions& options;
  const Source& source;
  const WorkFolder& work;
  const Device& device;
  const Calibration& calibration;
  std::span<const Group> groups;
};

// For each group, the KL that errors like those of `bits` cause when it alone has them.
std::vector<double> measure_costs(const Conversion& conversion, double bits);

struct QuantizedModel {
  std::vector<std::filesystem::path> parts;
  double divergence = 0;  // On the held-out rows.
};

QuantizedModel quantize_model(const Conversion& conversion, std::span<const int> rates);

}  // namespace pergola::convert

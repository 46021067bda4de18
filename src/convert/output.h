#pragma once

#include <filesystem>
#include <span>
#include <string>

#include "convert/convert.h"
#include "convert/quantizer.h"
#include "convert/source.h"

namespace pergola::convert {

// Adds a quantized matrix as ExLlamaV3 stores it. Its bytes must stay in place until the file is written.
void add_quantized(SafetensorsWriter& writer, const Source& source, const Matrix& matrix);

// The trunk's matrix that was added so, where `shape` is the quantized_shape that it has.
OwnedMatrix read_quantized(const SafetensorsFile& part, const Source& source, Matrix shape);

struct OutputDescription {
  double bits = 0;
  FixedRates fixed;
  size_t calibration_rows = 0;
  int calibration_length = 0;
  size_t shard_bytes = size_t{8192} << 20;
};

// Fills `folder` from the `parts` of quantized matrices and the rest of the source. Returns the weights' size.
size_t assemble(const Source& source, std::span<const std::filesystem::path> parts,
                const OutputDescription& description, const std::filesystem::path& folder);

}  // namespace pergola::convert

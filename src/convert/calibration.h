#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "convert/convert.h"
#include "convert/work_folder.h"

namespace pergola::convert {

// Rows of tokens: first those to calibrate on, then those that are held out.
struct Calibration {
  std::vector<Token> tokens;
  int row_length = 0;
  size_t row_count = 0;  // Without the held-out ones.
  int token_count = 0;   // The vocabulary's size without its padding.

  size_t held_out_tokens() const { return tokens.size() - row_count * row_length; }
};

// From the user's text, or else written by the model, which is the one time that all of it is in memory.
Calibration make_calibration(const Checkpoint& model, const ConvertOptions& options, const Device& device,
                             const WorkFolder& work);

}  // namespace pergola::convert

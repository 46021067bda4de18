#pragma once

#include <cstddef>

#include "convert/grid.h"

namespace pergola::convert {

// Writes the ring of bits whose mul1 values are nearest to 16 x 16 targets, and replaces those with the values.
void encode_tile(int half_bits, View tile, std::byte* bytes);

}  // namespace pergola::convert

#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "formats/tensor_type.h"

// The types whose rows are runs of blocks: plain numbers and GGUF's quantized types.
namespace pergola {

// What a nibble of IQ4_NL and IQ4_XS stands for, and twice what one of MXFP4 does.
inline constexpr std::array<int8_t, 16> iq4_values = {-127, -104, -83, -65, -49, -35, -22, -10,
                                                      1,    13,   25,  38,  53,  69,  89,  113};
inline constexpr std::array<int8_t, 16> doubled_fp4_values = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

// `weights` holds a whole number of blocks.
void decode_blocks(TensorType type, const std::byte* blocks, std::span<float> weights);

std::span<const TensorType> block_types();

// "Q4_K", "BF16", "EXL3".
std::string_view tensor_type_name(TensorType type);
// A block type by that name, in any letter case.
std::optional<TensorType> find_block_type(std::string_view name);

}  // namespace pergola

#include "backend/cpu/matrix/packing.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <vector>

#include "backend/cpu/matrix/word_order.h"
#include "core/error.h"
#include "core/numeric.h"

namespace pergola::cpu {
namespace {

constexpr int tile_side = 16;  // Of EXL3's tiles.
constexpr int tile_segments = 8;
constexpr size_t cache_line = 64;

bool is_plain(TensorType type) { return block_geometry(type).weights == 1; }

// A *fibre* is what one lane of a panel holds: an output's row of blocks, or in EXL3 a segment of each tile in a
// column of tiles, which serves two outputs.
struct Layout {
  int output_unit;
  int padded_outputs;
  int padded_inputs;
  int outputs_per_fibre;
  BlockGeometry block;

  size_t block_count() const { return padded_inputs / block.weights; }
  size_t fibre_bytes() const { return block_count() * block.bytes; }
  size_t fibre_count() const { return padded_outputs / outputs_per_fibre; }
  size_t weight_bytes() const { return round_up(fibre_count() * fibre_bytes(), cache_line); }
};

Layout layout_of(const Matrix& matrix) {
  if (matrix.type == TensorType::exl3) {
    return {hadamard_width,
            round_up(matrix.outputs, hadamard_width),
            round_up(matrix.inputs, hadamard_width),
            2,
            {tile_side, 2 * matrix.half_bits}};
  }
  if (matrix.type == TensorType::exl3_embedding)
    fail("{}: a trellis-coded embedding cannot be the output head", matrix.name);
  const BlockGeometry block = is_plain(matrix.type) ? fixed_point_block : block_geometry(matrix.type);
  return {strip_outputs, round_up(matrix.outputs, strip_outputs), round_up(matrix.inputs, block.weights), 1, block};
}

uint32_t word_at(const std::byte* place) {
  uint32_t word = 0;
  std::memcpy(&word, place, sizeof word);
  return word;
}

void set_word(std::byte* place, uint32_t word) { std::memcpy(place, &word, sizeof word); }

// Takes four octets' one-bit fields, `pitch` bits apart and `count` to an octet. Moves that of weight k of octet o to
// bit 8 (k % 4) + 4 (k / 4) + o, so that a shift and a mask give a line its four.
uint32_t spread(uint64_t fields, int pitch, int count) {
  static constexpr auto table = [] {
    std::array<uint32_t, 256> places = {};
    for (uint32_t octet = 0; octet < 256; ++octet) {
      for (int weight = 0; weight < 8; ++weight)
        places[octet] |= (octet >> weight & 1) << (weight % 4 * 8 + weight / 4 * 4);
    }
    return places;
  }();
  uint32_t result = 0;
  for (int octet = 0; octet < 4; ++octet) result |= table[fields >> (pitch * octet) & ((1U << count) - 1)] << octet;
  return result;
}

// Spreads `word_count` words, `stride` bytes apart. With seven fields to an octet, the top nibble stays.
void spread_words(std::byte* place, int word_count, int stride, int count) {
  for (; word_count > 0; --word_count, place += stride) {
    const uint32_t word = word_at(place);
    set_word(place, spread(word, count, count) | (count == 7 ? word & 0xF0000000 : 0));
  }
}

// IQ2_XS has a 9-bit index and seven signs in each 16 bits.
void split_indices_from_signs(std::byte* place) {
  uint64_t fields = 0;
  std::memcpy(&fields, place, sizeof fields);
  uint32_t signs = spread(fields >> 9, 16, 7);
  for (int octet = 0; octet < 4; ++octet) {
    place[octet] = static_cast<std::byte>(fields >> (16 * octet));
    signs |= (fields >> (16 * octet + 8) & 1) << (28 + octet);
  }
  set_word(place + 4, signs);
}

// Q4_K's and Q5_K's scales become a word of their low nibbles, the same for the minima, and a word of their top bits.
void split_six_bit_scales(std::byte* place) {
  const auto at = [place](int index) { return std::to_integer<uint32_t>(place[index]); };
  std::array<uint32_t, 3> planes = {};
  for (int group = 0; group < 8; ++group) {
    for (int kind = 0; kind < 2; ++kind) {
      const uint32_t number = group < 4 ? at(4 * kind + group) & 63
                                        : (at(4 + group) >> (4 * kind) & 15) | at(4 * kind + group - 4) >> 6 << 4;
      planes[kind] |= (number & 15) << (4 * group);
      planes[2] |= number >> 4 << (4 * group + 2 * kind);
    }
  }
  std::memcpy(place, planes.data(), sizeof planes);
}

// Moves the few fields that vectors could not take apart cheaply. No bit is lost or added.
void rearrange(TensorType type, std::byte* block) {
  switch (type) {
      // clang-format off
    case TensorType::q5_0: spread_words(block + 2, 1, 0, 8); break;
    case TensorType::q5_1: spread_words(block + 4, 1, 0, 8); break;
    case TensorType::q4_k: case TensorType::q5_k: split_six_bit_scales(block + 4); break;
    case TensorType::iq2_xxs: spread_words(block + 6, 8, 8, 7); break;
    case TensorType::iq2_xs: for (int offset = 2; offset < 66; offset += 8) split_indices_from_signs(block + offset); break;
    case TensorType::iq2_s: spread_words(block + 34, 8, 4, 8); break;
    case TensorType::iq3_xxs: spread_words(block + 66, 8, 4, 7); break;
    case TensorType::iq3_s: spread_words(block + 74, 8, 4, 8); break;
    default: break;
      // clang-format on
  }
}

// Packs `strip_outputs` fibres at a time, for one worker.
class StripPacker {
 public:
  StripPacker(const Matrix& matrix, const Layout& layout) : matrix_(matrix), layout_(layout) {}

  void pack(size_t first_fibre, std::byte* destination) {
    fibres_.assign(strip_outputs * layout_.fibre_bytes(), std::byte{0});
    if (matrix_.type == TensorType::exl3) {
      read_segments(first_fibre);
    } else {
      for (size_t row = first_fibre; row < std::min<size_t>(first_fibre + strip_outputs, matrix_.outputs); ++row) {
        read_row(row, &fibres_[(row - first_fibre) * layout_.fibre_bytes()]);
      }
    }
    const size_t width = static_cast<size_t>(panel_lanes()) * (is_plain(matrix_.type) ? 2 : 1);
    for (size_t fibre = 0; fibre < strip_outputs; fibre += width) {
      interleave(&fibres_[fibre * layout_.fibre_bytes()], width, destination + fibre * layout_.fibre_bytes());
    }
  }

 private:
  void read_row(size_t row, std::byte* fibre) {
    if (is_plain(matrix_.type)) {
      const size_t element_bytes = block_geometry(matrix_.type).bytes;
      const size_t row_bytes = element_bytes * matrix_.inputs;
      stored_.resize(element_bytes * layout_.padded_inputs);
      read_bytes(matrix_, row * row_bytes, std::span(stored_).first(row_bytes));
      round_to_fixed_point(matrix_.type, stored_.data(), static_cast<int>(layout_.block_count()), fibre);
      return;
    }
    read_bytes(matrix_, row * layout_.fibre_bytes(), {fibre, layout_.fibre_bytes()});
    for (size_t block = 0; block < layout_.block_count(); ++block)
      rearrange(matrix_.type, fibre + block * layout_.block.bytes);
  }

  // At half rates every other segment starts in the middle of one of the tile's words, whose upper half comes first.
  void read_segments(size_t first_segment) {
    const size_t segment_bytes = layout_.block.bytes;
    const size_t half_words = segment_bytes / 2;
    stored_.resize(strip_outputs * segment_bytes);
    for (size_t block = 0; block < layout_.block_count(); ++block) {
      read_bytes(matrix_, (block * layout_.fibre_count() + first_segment) * segment_bytes, stored_);
      for (size_t segment = 0; segment < strip_outputs; ++segment) {
        std::byte* target = &fibres_[segment * layout_.fibre_bytes() + block * segment_bytes];
        if (half_words % 2 == 0) {
          std::memcpy(target, &stored_[segment * segment_bytes], segment_bytes);
          continue;
        }
        for (size_t half = 0; half < half_words; ++half) {
          std::memcpy(target + 2 * std::min(half ^ 1, half_words - 1),
                      &stored_[2 * ((segment * half_words + half) ^ 1)], 2);
        }
      }
    }
  }

  void interleave(const std::byte* fibres, size_t width, std::byte* panel) const {
    const size_t block_bytes = layout_.block.bytes;
    const size_t fibre_bytes = layout_.fibre_bytes();
    const size_t stub_bytes = block_bytes % 4;
    const size_t word_bytes = block_bytes - stub_bytes;
    const bool ends_panel = is_plain(matrix_.type) || matrix_.type == TensorType::exl3;
    const bool ends_block = ends_panel || matrix_.type == TensorType::q3_k || matrix_.type == TensorType::q6_k;
    for (const std::byte* block = fibres; block < fibres + fibre_bytes;
         block += block_bytes, panel += block_bytes * width) {
      const std::byte* words = block + (ends_block ? 0 : stub_bytes);
      for (size_t word = 0; word < word_bytes / 4; ++word) {
        std::byte* line = panel + ((ends_panel ? 0 : stub_bytes) + size_t{4} * places_[word]) * width;
        for (size_t lane = 0; lane < width; ++lane)
          std::memcpy(line + 4 * lane, words + lane * fibre_bytes + 4 * word, 4);
      }
      const std::byte* stub = block + (ends_block ? word_bytes : 0);
      std::byte* stubs = panel + (ends_panel ? word_bytes * width : 0);
      for (size_t lane = 0; lane < width; ++lane) {
        for (size_t offset = 0; offset < stub_bytes; ++offset) *stubs++ = stub[lane * fibre_bytes + offset];
      }
    }
  }

  static_assert(strip_outputs % tile_segments == 0, "a strip is whole tiles");

  const Matrix& matrix_;
  const Layout& layout_;
  std::array<uint8_t, max_block_words> places_ = word_places(matrix_.type, layout_.block.bytes / 4);
  std::vector<std::byte> stored_;
  std::vector<std::byte> fibres_;
};

}  // namespace

size_t packed_bytes(const Matrix& matrix) {
  const Layout layout = layout_of(matrix);
  const size_t scale_count = matrix.type == TensorType::exl3 ? layout.padded_inputs + layout.padded_outputs : 0;
  return layout.weight_bytes() + scale_count * sizeof(float);
}

PackedMatrix pack(const Matrix& matrix, std::byte* memory, ThreadPool& pool) {
  const Layout layout = layout_of(matrix);
  PackedMatrix packed = {.kernel = kernel_for(matrix),
                         .outputs = matrix.outputs,
                         .inputs = matrix.inputs,
                         .padded_outputs = layout.padded_outputs,
                         .padded_inputs = layout.padded_inputs,
                         .output_unit = layout.output_unit,
                         .output_bytes = layout.fibre_bytes() / layout.outputs_per_fibre,
                         .weights = memory,
                         .hash = codebook_hash(matrix.codebook)};
  if (packed.kernel.multiply == nullptr)
    fail("{}: its codebook has no rate of {} bits", matrix.name, matrix.half_bits / 2.0);
  if (!matrix.bias.empty()) fail("{}: a projection with a bias is not supported", matrix.name);

  std::vector<StripPacker> packers(pool.thread_count(), StripPacker(matrix, layout));
  pool.for_each(layout.fibre_count() / strip_outputs, [&](size_t strip, int worker) {
    packers[worker].pack(strip * strip_outputs, memory + strip * strip_outputs * layout.fibre_bytes());
  });

  if (matrix.type == TensorType::exl3) {
    auto* scales = reinterpret_cast<float*>(memory + layout.weight_bytes());
    packed.input_scales = scales;
    packed.output_scales = scales + layout.padded_inputs;
    std::copy_n(matrix.input_scales.data(), layout.padded_inputs, scales);
    std::copy_n(matrix.output_scales.data(), layout.padded_outputs, scales + layout.padded_inputs);
  }
  return packed;
}

}  // namespace pergola::cpu

#include <cuda_bf16.h>

#include <algorithm>
#include <vector>

#include "backend/cuda/matrix/loader.cuh"
#include "backend/cuda/matrix/wide.cuh"
#include "core/error.h"
#include "formats/blocks.h"
#include "formats/grids.h"

namespace pergola::cuda {
namespace {

constexpr int load_threads = 256;

struct SynthesisJob {
  uint64_t* words;
  size_t first_word;
  size_t word_count;
  uint64_t seed;
  int period;
  uint8_t keep[256];
  uint8_t force[256];
};

__global__ void synthesize_kernel(const __grid_constant__ SynthesisJob job) {
  await_inputs();
  const size_t index = static_cast<size_t>(blockIdx.x) * load_threads + threadIdx.x;
  if (index >= job.word_count) return;
  uint64_t keep = 0;
  uint64_t force = 0;
  int place = (job.first_word + index) * 8 % job.period;
  for (int i = 0; i < 8; ++i, place = place + 1 == job.period ? 0 : place + 1) {
    keep |= uint64_t{job.keep[place]} << (8 * i);
    force |= uint64_t{job.force[place]} << (8 * i);
  }
  job.words[index] = (random_bits(job.seed, job.first_word + index) & keep) | force;
}

// The source is a piece of the file's matrix: whole tiles of outputs, or for EXL3 whole groups of inputs.
struct RepackJob {
  const std::byte* source;
  std::byte* destination;  // Of the whole matrix.
  PackedShape shape;
  TensorType source_type;
  int first;  // Tile, or for EXL3 group.
};

// A block of the grid makes one unit.
__global__ void repack_blocks_kernel(const __grid_constant__ RepackJob job) {
  await_inputs();
  const PackedShape& shape = job.shape;
  const int tile = job.first + blockIdx.y;
  std::byte* unit = job.destination +
                    size_t{unit_index(tile, blockIdx.x, shape.tile_count(), shape.unit_count())} * shape.unit_bytes();
  const int row_count = min(tile_outputs, shape.outputs - tile * tile_outputs);
  if (shape.type == TensorType::f16) {
    for (int i = threadIdx.x; i < row_count * group_size; i += load_threads) {
      const int input = blockIdx.x * group_size + i % group_size;
      if (input >= shape.inputs) continue;
      const size_t index = static_cast<size_t>(blockIdx.y * tile_outputs + i / group_size) * shape.inputs + input;
      reinterpret_cast<__half*>(unit)[i] =
          job.source_type == TensorType::f16 ? reinterpret_cast<const __half*>(job.source)[index]
          : job.source_type == TensorType::f32
              ? __float2half(reinterpret_cast<const float*>(job.source)[index])
              : __float2half(reinterpret_cast<const __nv_bfloat16*>(job.source)[index]);
    }
    return;
  }
  const BlockGeometry geometry = packed_block(shape.type);
  const BlockHeader header = block_header(shape.type);
  const int unit_blocks = shape.unit_groups() * group_size / geometry.weights;
  const int row_blocks = shape.inputs / geometry.weights;
  const int body_bytes = geometry.bytes - header.bytes;
  for (int i = threadIdx.x; i < row_count * unit_blocks * geometry.bytes; i += load_threads) {
    const int block = i / geometry.bytes;
    const int byte = i % geometry.bytes;
    const int column = blockIdx.x * unit_blocks + block % unit_blocks;
    if (column >= row_blocks) continue;
    const size_t row = blockIdx.y * tile_outputs + block / unit_blocks;
    const bool in_header = byte >= header.offset && byte < header.offset + header.bytes;
    const int place = in_header ? tile_outputs * unit_blocks * body_bytes + block * header.bytes + byte - header.offset
                                : block * body_bytes + byte - (byte < header.offset ? 0 : header.bytes);
    const std::byte* source = job.source + (row * row_blocks + column) * geometry.bytes + byte;
    if (in_header || !looks_up_pairs(shape.type)) {
      unit[place] = *source;
      continue;
    }
    // The file has 32 codes as 16 low nibbles, then 16 high ones.
    const int pair = (byte - header.bytes) % 16;
    const auto code = [&](int index) { return source[index % 16 - pair] >> (index / 16 * 4) & std::byte{15}; };
    unit[place] = code(2 * pair) | code(2 * pair + 1) << 4;
  }
}

// Moves 16 bits at a time. Streams run from the top of each 32-bit word, so their half h is element h ^ 1.
__global__ void repack_trellis_kernel(const __grid_constant__ RepackJob job) {
  await_inputs();
  const PackedShape& shape = job.shape;
  const int half_bits = shape.half_bits;
  const size_t index = unit_index(blockIdx.x, job.first + blockIdx.y, shape.tile_count(), shape.unit_count());
  auto* unit = reinterpret_cast<uint16_t*>(job.destination + index * shape.unit_bytes());
  const int chunk_halves = 2 * trellis_chunk_words(half_bits);
  for (int i = threadIdx.x; i < shape.unit_bytes() / 2; i += load_threads) {
    const int lane = i / chunk_halves % 32;
    const int lane_half = (i / (32 * chunk_halves) * chunk_halves + i % chunk_halves) ^ 1;
    const int run = lane_half / half_bits;
    const size_t input_tile = blockIdx.y * 8 + 2 * (lane % 4) + run % 2;
    const size_t tile = input_tile * 2 * shape.tile_count() + 2 * blockIdx.x + run / 2;
    const int tile_half = lane / 4 * half_bits + lane_half % half_bits;
    unit[i] = reinterpret_cast<const uint16_t*>(job.source)[tile * 8 * half_bits + (tile_half ^ 1)];
  }
}

std::span<const std::byte> grid_table(TensorType type) {
  switch (type) {
      // clang-format off
    case TensorType::iq2_xxs: return std::as_bytes(std::span(iq2_xxs_grid));
    case TensorType::iq2_xs: return std::as_bytes(std::span(iq2_xs_grid));
    case TensorType::iq2_s: return std::as_bytes(std::span(iq2_s_grid));
    case TensorType::iq3_xxs: return std::as_bytes(std::span(iq3_xxs_grid));
    case TensorType::iq3_s: return std::as_bytes(std::span(iq3_s_grid));
    default: return std::as_bytes(std::span(iq1_grid));
      // clang-format on
  }
}

std::vector<__half2> pair_table(const std::array<int8_t, 16>& values) {
  std::vector<__half2> table;
  for (int byte = 0; byte < 256; ++byte) {
    table.insert(table.end(), pair_copies, __floats2half2_rn(values[byte % 16], values[byte / 16]));
  }
  return table;
}

}  // namespace

DeviceMatrix MatrixLoader::load(std::span<const Matrix> stack) {
  const PackedShape shape = packed_shape(stack.front());
  std::byte* weights = card_.allocate(stack_bytes(shape, stack.size())).data();
  for (size_t i = 0; i < stack.size(); ++i) {
    const PackedShape other = packed_shape(stack[i]);
    if (other.type != shape.type || other.weight_bytes() != shape.weight_bytes() || other.codebook != shape.codebook) {
      fail("{} differs in type from {}; a layer's experts must have one", stack[i].name, stack.front().name);
    }
    load_weights(stack[i], weights + i * shape.weight_bytes());
  }
  DeviceMatrix result = {.shape = shape, .weights = weights, .grid = grid(shape.type)};
  if (!shape.rotated()) return result;

  std::vector<__half> scales;
  for (const auto member : {&Matrix::input_scales, &Matrix::output_scales}) {
    for (const Matrix& matrix : stack) scales.insert(scales.end(), (matrix.*member).begin(), (matrix.*member).end());
  }
  std::byte* destination = weights + stack.size() * shape.weight_bytes();
  copier_.upload(destination, std::as_bytes(std::span(scales)));
  result.input_scales = reinterpret_cast<const __half*>(destination);
  result.output_scales = result.input_scales + stack.size() * shape.input_scale_count();
  return result;
}

DeviceMatrix MatrixLoader::load_with_peaks(const Matrix& matrix) {
  DeviceMatrix result = load({&matrix, 1});
  if (result.shape.peak_count() == 0) return result;
  auto* peaks = reinterpret_cast<float*>(card_.allocate(result.shape.peak_count() * sizeof(float)).data());
  find_peaks(card_.select(), result, peaks);
  result.peaks = peaks;
  return result;
}

void MatrixLoader::load_weights(const Matrix& matrix, std::byte* destination) {
  const PackedShape shape = packed_shape(matrix);
  const size_t total_bytes = matrix.byte_count();
  const int slice_count = shape.rotated() ? shape.group_count() : shape.tile_count();
  const size_t slice_bytes = shape.rotated() ? total_bytes / slice_count : total_bytes / shape.outputs * tile_outputs;
  if (slice_bytes > transfer_bytes) fail("{} is too wide for the CUDA back end", matrix.name);
  const int piece_slices = static_cast<int>(transfer_bytes / slice_bytes);
  for (int first = 0; first < slice_count; first += piece_slices) {
    const int count = std::min(piece_slices, slice_count - first);
    fetch(matrix, first * slice_bytes, std::min(count * slice_bytes, total_bytes - first * slice_bytes));
    const dim3 blocks(shape.rotated() ? shape.tile_count() : shape.unit_count(), count);
    launch(card_.select(), shape.rotated() ? repack_trellis_kernel : repack_blocks_kernel, {blocks, load_threads},
           RepackJob{scratch_, destination, shape, matrix.type, first});
  }
}

void MatrixLoader::fetch(const Matrix& matrix, size_t offset, size_t bytes) {
  if (!matrix.synthetic) return copier_.upload(scratch_, matrix.bytes.subspan(offset, bytes));
  const SyntheticBytes& recipe = *matrix.synthetic;
  SynthesisJob job = {reinterpret_cast<uint64_t*>(scratch_), offset / 8, divide_up<size_t>(bytes, 8), recipe.seed,
                      static_cast<int>(recipe.keep.size())};
  if (recipe.keep.size() > sizeof(job.keep)) fail("the recipe of {} is too long", matrix.name);
  std::ranges::copy(recipe.keep, job.keep);
  std::ranges::copy(recipe.force, job.force);
  launch(card_.select(), synthesize_kernel,
         {static_cast<unsigned>(divide_up<size_t>(job.word_count, load_threads)), load_threads}, job);
}

const std::byte* MatrixLoader::grid(TensorType type) {
  if (grid_bytes(type) == 0) return nullptr;
  const auto [entry, fresh] = grids_.try_emplace(type, free_grids_.data());
  if (fresh) {
    if (looks_up_pairs(type)) {
      const std::vector<__half2> pairs = pair_table(type == TensorType::mxfp4 ? doubled_fp4_values : iq4_values);
      copier_.upload(free_grids_.data(), std::as_bytes(std::span(pairs)));
    } else {
      copier_.upload(free_grids_.data(), grid_table(type));
    }
    free_grids_ = free_grids_.subspan(grid_bytes(type));
  }
  return entry->second;
}

}  // namespace pergola::cuda

#include "backend/cuda/matrix/formats.cuh"
#include "backend/cuda/matrix/wide.cuh"

namespace pergola::cuda {
namespace {

constexpr int expand_warps = 4;
constexpr int warp_units = 2;

struct ExpandJob {
  const std::byte* weights;
  const std::byte* grid;
  std::byte* destination;
  CodebookHash hash;
  int format, grid_bytes, unit_count, tile_count, output_capacity;
  bool bytes;
};

__device__ __forceinline__ uint32_t expanded_bytes(const uint32_t* hashes) {
  // Times 64, the quarter of the sum lands in the second byte.
  const auto shifted = [&](int i) { return __dp4a(hashes[i], 0x40404040U, static_cast<uint32_t>(-509 * 64)); };
  return __byte_perm(__byte_perm(shifted(0), shifted(1), 0x51), __byte_perm(shifted(2), shifted(3), 0x51), 0x5410);
}

template <typename Format>
__device__ __forceinline__ void expand_group(const ExpandJob& job, const Format& format, int tile, int group) {
  const auto store = [&](int eighth, int piece, int element_bytes, uint4 values) {
    const int place = tile * tile_outputs + expanded_place(8 * eighth + lane_index() / 4);
    const int byte = 64 * piece + 16 * (lane_index() & 3);
    *reinterpret_cast<uint4*>(job.destination +
                              swizzled_offset(place, group, byte, element_bytes, job.output_capacity)) = values;
  };
  if constexpr (Format::shape.sums_bytes()) {
    if (job.bytes) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        uint32_t hashes[2][16];
        format.hashes(i / 2, i % 2, hashes);
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          const uint32_t* run = hashes[j];
          store(i / 2 * 2 + j, i % 2, 1,
                {expanded_bytes(run), expanded_bytes(run + 4), expanded_bytes(run + 8), expanded_bytes(run + 12)});
        }
      }
      return;
    }
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    HalfRun weights[2];
    format.halves(half, weights);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint32_t* run = weights[i / 4] + i % 4 * 4;
      store(2 * half + i / 4, i % 4, 2, {run[0], run[1], run[2], run[3]});
    }
  }
}

__global__ void __launch_bounds__(expand_warps * 32) expand_kernel(const __grid_constant__ ExpandJob job) {
  extern __shared__ __align__(16) std::byte shared[];
  release_dependents();
  stage_grid(shared, job.grid, job.grid_bytes);
  const int warp = uniform_warp_index();
  const int first = (blockIdx.x * expand_warps + warp) * warp_units;
  const int count = min(warp_units, job.tile_count * job.unit_count - first);
  visit_format(job.format, [&](auto identity) {
    using Format = typename decltype(identity)::type;
    constexpr int unit_bytes = Format::shape.unit_bytes();
    std::byte* units = shared + job.grid_bytes + warp * warp_units * unit_bytes;
    for (int byte = 16 * lane_index(); byte < count * unit_bytes; byte += 512) {
      copy_async(shared_address(units + byte), job.weights + static_cast<size_t>(first) * unit_bytes + byte);
    }
    commit_copies();
    await_inputs();
    await_copies<0>();
    __syncwarp();
    constexpr int unit_groups = Format::shape.unit_groups();
#pragma unroll 1
    for (int i = 0; i < count * unit_groups; ++i) {
      const unsigned index = first + i / unit_groups;
      const unsigned band = index / (band_tiles * job.unit_count);
      const unsigned within = index - band * band_tiles * job.unit_count;
      const unsigned width = band_width(band, job.tile_count);
      expand_group(job, Format({units + i / unit_groups * unit_bytes, shared, i % unit_groups, job.hash}),
                   band * band_tiles + within % width, within / width * unit_groups + i % unit_groups);
    }
  });
}

}  // namespace

void expand(const Queue& queue, const DeviceMatrix& matrix, const WideJob& job, std::byte* destination) {
  const PackedShape& shape = matrix.shape;
  const int total_units = shape.tile_count() * shape.unit_count();
  const Grid grid = {divide_up(total_units, expand_warps * warp_units), expand_warps * 32,
                     grid_bytes(shape.type) + expand_warps * warp_units * shape.unit_bytes()};
  launch(queue, expand_kernel, grid,
         {matrix.weights, matrix.grid, destination, codebook_hash(shape.codebook), format_number(shape),
          grid_bytes(shape.type), shape.unit_count(), shape.tile_count(), job.output_capacity, job.bytes});
}

}  // namespace pergola::cuda

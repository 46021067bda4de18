#include "backend/cuda/matrix/formats.cuh"
#include "backend/cuda/matrix/wide.cuh"

namespace pergola::cuda {
namespace {

constexpr int expand_warps = 4;
constexpr int warp_units = 2;

enum class Target : uint8_t { halves, mul1_bytes, scaled_bytes };

struct ExpandJob {
  const std::byte* weights;
  const std::byte* grid;
  const float* peaks;
  float* found_peaks;  // If set, this is all that is written.
  std::byte* destination;
  CodebookHash hash;
  int format, grid_bytes, unit_bytes, unit_groups, unit_count, tile_count, output_capacity;
  bool rotates;
};

using FloatRun = float4[8];

// Rotates a tile as prepare_wide rotates its inputs: between a lane's eight fours by additions, and within them and
// between lanes on the tensor cores.
__device__ __forceinline__ void rotate(HalfRun (&weights)[2], FloatRun (&rotated)[2]) {
  const uint32_t lane_sign = negated_before_rotation(32 * (lane_index() & 3)) ? sign_bits : 0;
#pragma unroll
  for (HalfRun& run : weights) {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      run[i] ^= lane_sign ^ (negated_before_rotation(2 * i) ? 0x8000U : 0) ^
                (negated_before_rotation(2 * i + 1) ? 0x80000000U : 0);
    }
#pragma unroll
    for (int distance = 2; distance < 16; distance *= 2) {
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        if ((i & distance) != 0) continue;
        const __half2 low = as_halves(run[i]);
        const __half2 high = as_halves(run[i + distance]);
        run[i] = as_word(__hadd2(low, high));
        run[i + distance] = as_word(__hsub2(low, high));
      }
    }
  }
  // Half precision has this 1 / sqrt(128) to within a ten-thousandth.
  const uint32_t entries = hadamard_entries(0.08838834764831845F);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const uint32_t fours[4] = {weights[0][2 * i], weights[1][2 * i], weights[0][2 * i + 1], weights[1][2 * i + 1]};
    float low[4] = {};
    float high[4] = {};
    mma_half(low, fours, entries, entries);
    mma_half(high, fours, entries, entries ^ sign_bits);
    rotated[0][i] = {low[0], low[1], high[0], high[1]};
    rotated[1][i] = {low[2], low[3], high[2], high[3]};
  }
}

// Stores a lane's words of output 8 * eighth + g of a tile.
template <int count>
__device__ __forceinline__ void store_run(const ExpandJob& job, int tile, int group, int eighth,
                                          const uint32_t (&words)[count]) {
  const int place = tile * tile_outputs + expanded_place(8 * eighth + lane_index() / 4);
#pragma unroll
  for (int i = 0; i < count; i += 4) {
    const size_t offset =
        swizzled_offset(place, group, 16 * i + 16 * (lane_index() & 3), count / 8, job.output_capacity);
    *reinterpret_cast<uint4*>(job.destination + offset) = {words[i], words[i + 1], words[i + 2], words[i + 3]};
  }
}

__device__ __forceinline__ void store_scaled(const ExpandJob& job, int tile, int group, HalfGroup& weights) {
  const int first_output = tile * tile_outputs + lane_index() / 4;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    FloatRun values[2];
    if (job.rotates) {
      rotate(weights[half], values);
    } else {
#pragma unroll
      for (int i = 0; i < 16; ++i)
        values[i / 8][i % 8] = unpack_halves({weights[half][i / 8][i % 8 * 2], weights[half][i / 8][i % 8 * 2 + 1]});
    }
#pragma unroll
    for (int eighth = 2 * half; eighth < 2 * half + 2; ++eighth) {
      const FloatRun& run = values[eighth % 2];
      if (job.found_peaks != nullptr) {
        float peak = 0;
#pragma unroll
        for (const float4 four : run) peak = fmaxf(peak, magnitude(four));
        atomicMax(reinterpret_cast<unsigned*>(job.found_peaks) + first_output + 8 * eighth, __float_as_uint(peak));
        continue;
      }
      const float factor = __fdividef(127, fmaxf(job.peaks[first_output + 8 * eighth], 1e-30F));
      uint32_t words[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) words[i] = pack_bytes(run[i] * factor);
      store_run(job, tile, group, eighth, words);
    }
  }
}

template <Target target>
__global__ void __launch_bounds__(expand_warps * 32, 4) expand_kernel(const __grid_constant__ ExpandJob job) {
  extern __shared__ __align__(16) std::byte shared[];
  // Finding peaks follows the loader, whose weights are not there before await_inputs.
  if (job.found_peaks != nullptr) await_inputs();
  release_dependents();
  const int warp = uniform_warp_index();
  const int first = (blockIdx.x * expand_warps + warp) * warp_units;
  const int count = min(warp_units, job.tile_count * job.unit_count - first);
  std::byte* units = shared + job.grid_bytes + warp * warp_units * job.unit_bytes;
  copy_range(shared_address(shared), job.grid, job.grid_bytes, threadIdx.x, expand_warps * 32);
  copy_range(shared_address(units), job.weights + static_cast<size_t>(first) * job.unit_bytes, count * job.unit_bytes,
             lane_index(), 32);
  commit_copies();
  await_copies<0>();
  __syncthreads();
  await_inputs();
#pragma unroll 1
  for (int i = 0; i < count; ++i) {
    const unsigned band = (first + i) / (band_tiles * job.unit_count);
    const unsigned within = first + i - band * band_tiles * job.unit_count;
    const unsigned width = band_width(band, job.tile_count);
    const int tile = band * band_tiles + within % width;
#pragma unroll 1
    for (int part = 0; part < job.unit_groups; ++part) {
      const int group = within / width * job.unit_groups + part;
      std::conditional_t<target == Target::mul1_bytes, ByteGroup, HalfGroup> weights;
      const UnitGroup source = {units + i * job.unit_bytes, shared, part, job.hash};
      if constexpr (target == Target::mul1_bytes) {
        visit_byte_format(job.format,
                          [&](auto format) { decode_bytes(typename decltype(format)::type(source), weights); });
      } else {
        decode_halves(job.format, source, weights);
      }
      if constexpr (target == Target::scaled_bytes) {
        store_scaled(job, tile, group, weights);
      } else {
#pragma unroll
        for (int eighth = 0; eighth < 4; ++eighth) store_run(job, tile, group, eighth, weights[eighth / 2][eighth % 2]);
      }
    }
  }
}

void launch_expansion(const Queue& queue, void (*kernel)(ExpandJob), const DeviceMatrix& matrix, float* found_peaks,
                      std::byte* destination, int output_capacity) {
  const PackedShape& shape = matrix.shape;
  const Grid grid = {divide_up(shape.tile_count() * shape.unit_count(), expand_warps * warp_units), expand_warps * 32,
                     grid_bytes(shape.type) + expand_warps * warp_units * shape.unit_bytes()};
  launch(queue, kernel, grid,
         {matrix.weights, matrix.grid, matrix.peaks, found_peaks, destination, codebook_hash(shape.codebook),
          format_number(shape), grid_bytes(shape.type), shape.unit_bytes(), shape.unit_groups(), shape.unit_count(),
          shape.tile_count(), output_capacity, !shape.rotated()});
}

}  // namespace

void expand(const Queue& queue, const DeviceMatrix& matrix, const WideJob& job, std::byte* destination) {
  const auto kernel = !job.bytes                  ? expand_kernel<Target::halves>
                      : matrix.shape.sums_bytes() ? expand_kernel<Target::mul1_bytes>
                                                  : expand_kernel<Target::scaled_bytes>;
  launch_expansion(queue, kernel, matrix, nullptr, destination, job.output_capacity);
}

void find_peaks(const Queue& queue, const DeviceMatrix& matrix, float* peaks) {
  launch_expansion(queue, expand_kernel<Target::scaled_bytes>, matrix, peaks, nullptr, 0);
}

}  // namespace pergola::cuda

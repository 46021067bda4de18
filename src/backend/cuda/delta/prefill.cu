// A prefill, in three kernels. `prepare` does for each chunk all that does not depend on the state; `scan` carries the
// state through the chunks, on the tensor cores; `finish` norms and gates the readouts.
#include <algorithm>

#include "backend/cuda/delta/head.cuh"

namespace pergola::cuda::delta {
namespace {

struct PrefillCall : DeltaCall {
  int chunk_count;
  KeyChunk* key_chunks;      // [chunk][key head]
  ValueChunk* value_chunks;  // [chunk][value head]

  __device__ __forceinline__ KeyChunk& keys(int chunk, int key_head) const {
    return key_chunks[chunk * layer.config.key_head_count + key_head];
  }
  __device__ __forceinline__ ValueChunk& values(int chunk, int head) const {
    return value_chunks[chunk * layer.config.value_head_count + head];
  }
  __device__ __forceinline__ HeadState& state(int head) const { return head_state(layer, step.runs[0].slot, head); }
};

// A ProductReader of a whole group that keeps several rows' loads in flight.
class RowReader {
 public:
  __device__ __forceinline__ RowReader(const ProductView& view, int group)
      : view_(view), column_(group * group_size + lane_index() * 4) {
    if (view.output_scales != nullptr) scales_ = __ldg(reinterpret_cast<const uint2*>(view.output_scales + column_));
  }

  template <int count>
  __device__ __forceinline__ void read(const int (&rows)[count], float4 (&values)[count]) const {
    float row_scales[count];
    if (view_.square_sums != nullptr) {
#pragma unroll
      for (int i = 0; i < count; ++i) {
        row_scales[i] = inverse_rms(view_.square_sums, rows[i], view_.input_count, view_.epsilon);
      }
    } else {
#pragma unroll
      for (int i = 0; i < count; ++i) row_scales[i] = view_.row_scales != nullptr ? view_.row_scales[rows[i]] : 1.0F;
    }
    view_.half_precision ? read_halves(rows, values) : read_parts(rows, values);
#pragma unroll
    for (int i = 0; i < count; ++i) values[i] = values[i] * row_scales[i];
  }

 private:
  template <int count>
  __device__ __forceinline__ void read_halves(const int (&rows)[count], float4 (&sums)[count]) const {
    const __half* source = static_cast<const __half*>(view_.sums) + column_;
    uint2 words[count];
#pragma unroll
    for (int i = 0; i < count; ++i) words[i] = *reinterpret_cast<const uint2*>(source + rows[i] * view_.stride);
#pragma unroll
    for (int i = 0; i < count; ++i) {
      sums[i] = view_.output_scales != nullptr ? hadamard_of_halves(words[i]) * unpack_halves(scales_)
                                               : unpack_halves(words[i]);
    }
  }

  template <int count>
  __device__ __forceinline__ void read_parts(const int (&rows)[count], float4 (&sums)[count]) const {
    const float* source = static_cast<const float*>(view_.sums) + column_;
#pragma unroll
    for (int i = 0; i < count; ++i) sums[i] = {};
#pragma unroll 1
    for (int part = 0; part < view_.part_count; ++part, source += view_.part_stride) {
#pragma unroll
      for (int i = 0; i < count; ++i)
        sums[i] = sums[i] + *reinterpret_cast<const float4*>(source + rows[i] * view_.stride);
    }
    if (view_.output_scales == nullptr) return;
#pragma unroll
    for (int i = 0; i < count; ++i) sums[i] = hadamard(sums[i]) * unpack_halves(scales_);
  }

  const ProductView& view_;
  int column_;
  uint2 scales_ = {};
};

// A lane's addresses for load_matrices, of the 16 x 16 blocks of a chunk's matrix. The four 8 x 8 quarters come down
// the columns, as an mma's first operand has them, or along the rows, as two second operands do.
class Blocks {
 public:
  __device__ __forceinline__ static Blocks down() { return {lane_index() % 16, lane_index() / 16}; }
  __device__ __forceinline__ static Blocks along() {
    return {lane_index() % 8 + lane_index() / 16 * 8, lane_index() / 8 % 2};
  }

  __device__ __forceinline__ uint32_t at(uint32_t matrix, int row, int column) const {
    return matrix + column / 4 * chunk_line_bytes + row * 16 * line_bytes + (offset_ ^ column % 4 * 32);
  }

 private:
  __device__ __forceinline__ Blocks(int row, int piece) : offset_(chunk_offset(row, piece * 16)) {}
  uint32_t offset_;
};

// Prepare -------------------------------------------------------------------------------------------------------------

// Backwards, since the last rows of the product are still in the L2 cache, and the scan starts with the first.
__device__ __forceinline__ int own_chunk() { return gridDim.y - 1 - blockIdx.y; }

constexpr int max_prepare_warps = 8;
constexpr int gram_stride = chunk_rows + 4;
using Gram = float[chunk_rows][gram_stride];

// One warp convolves one stream of the block's chunk, into `target`. Rows past the end are zero.
__device__ __forceinline__ void convolve(const PrefillCall& call, int stream, int head, std::byte* target) {
  constexpr int batch = 7;
  static_assert((history_rows + chunk_rows) % batch == 0);
  const int group = stream_group(call.layer.config, stream, head);
  const RowReader reader(call.mixed, group);
  const Taps taps = Taps::load(call.layer, group);
  const int first_row = own_chunk() * chunk_rows;
  const int last_row = call.step.row_count - 1;
  if (call.mixed.half_precision) {
    const int row = min(first_row + lane_index(), last_row);
    const __half* source = static_cast<const __half*>(call.mixed.sums) + row * call.mixed.stride + group * width;
    prefetch(source);
    prefetch(source + width / 2);
  }
  float4 window[history_rows + batch] = {};
#pragma unroll 1
  for (int first = -history_rows; first < chunk_rows; first += batch) {
    int rows[batch];
    float4 values[batch];
#pragma unroll
    for (int i = 0; i < batch; ++i) rows[i] = min(max(first_row + first + i, 0), last_row);
    reader.read(rows, values);
    if (first_row + first < 0) {
#pragma unroll
      for (int i = 0; i < history_rows; ++i) values[i] = lane_part(call.state(head).history[i][stream]);
    }
#pragma unroll
    for (int i = 0; i < history_rows; ++i) window[i] = window[batch + i];
#pragma unroll
    for (int i = 0; i < batch; ++i) {
      window[history_rows + i] = values[i];
      values[i] = taps.apply(window[i], window[i + 1], window[i + 2], window[i + 3]);
    }
    if (stream != value_stream) {
#pragma unroll
      for (int i = 0; i < batch; ++i) values[i] = values[i] * inverse_length(values[i]);
    }
#pragma unroll
    for (int i = 0; i < batch; ++i) {
      const int row = first + i;
      if (row < 0) continue;
      *reinterpret_cast<uint2*>(target + chunk_offset(row, lane_index() * 8)) =
          first_row + row <= last_row ? pack_halves(values[i]) : uint2{};
    }
  }
}

// One warp finds the blocks of left * keys^T that touch the lower triangle.
__device__ __forceinline__ void multiply_by_keys(uint32_t left, uint32_t keys, Gram& gram) {
#pragma unroll
  for (int block = 0; block < 3; ++block) {
    const int row = (block + 1) / 2;
    const int column = block / 2;
    float sums[2][4] = {};
#pragma unroll
    for (int step = 0; step < width / 16; ++step) {
      uint32_t a[4];
      uint32_t b[4];
      load_matrices(a, Blocks::down().at(left, row, step));
      load_matrices(b, Blocks::along().at(keys, column, step));
      mma_half(sums[0], a, b[0], b[1]);
      mma_half(sums[1], a, b[2], b[3]);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float* target = &gram[row * 16 + i % 2 * 8 + lane_index() / 4][column * 16 + i / 2 * 8 + lane_index() % 4 * 2];
      *reinterpret_cast<float2*>(target) = {sums[i / 2][i % 2 * 2], sums[i / 2][i % 2 * 2 + 1]};
    }
  }
}

// One output of a product that is not rotated, for one thread.
__device__ __forceinline__ float read_scalar(const ProductView& view, int row, int column) {
  float sum = 0;
  const int offset = row * view.stride + column;
  if (view.half_precision) {
    sum = __half2float(static_cast<const __half*>(view.sums)[offset]);
  } else {
#pragma unroll 8
    for (int part = 0; part < view.part_count; ++part) {
      sum += static_cast<const float*>(view.sums)[offset + part * view.part_stride];
    }
  }
  if (view.square_sums == nullptr) return view.row_scales != nullptr ? sum * view.row_scales[row] : sum;
  float squares = 0;
#pragma unroll 8
  for (int group = 0; group * group_size < view.input_count; ++group) {
    squares += view.square_sums[row * max_hidden_groups + group];
  }
  return sum * rsqrtf(squares / static_cast<float>(view.input_count) + view.epsilon);
}

// One warp finds a value head's ChunkWeights, lane j having token j and column j. The decays factor out of the
// inverse, so the forward substitution reads only the key head's own K K^T.
__device__ __forceinline__ void weigh(const PrefillCall& call, int head, const Gram& key_gram, const Gram& query_gram) {
  const int lane = lane_index();
  const int row = own_chunk() * chunk_rows + lane;
  float beta = 0;
  float exponent = 0;
  if (row < call.step.row_count) {
    const float time = read_scalar(call.a, row, head) + call.layer.time_bias[head];
    beta = sigmoid(read_scalar(call.b, row, head));
    // A token that wipes the state must not cost the later ones' differences their precision.
    exponent = fmaxf(log_decay(call.layer.decay[head], time), -30.0F);
  }
#pragma unroll
  for (int distance = 1; distance < chunk_rows; distance *= 2) {
    const float earlier = __shfl_up_sync(whole_warp, exponent, distance);
    if (lane >= distance) exponent += earlier;
  }
  ChunkWeights& weights = call.values(own_chunk(), head).weights;
  weights.decay_from_start[lane] = expf(exponent);
  weights.decay_to_end[lane] = expf(__shfl_sync(whole_warp, exponent, chunk_rows - 1) - exponent);

  // Even lanes store pairs of the first triangle, and odd lanes of the second.
  const bool odd = lane % 2 != 0;
  const int byte = lane / 2 * 4 + (odd ? line_bytes / 2 : 0);
  float inverse[chunk_rows] = {};
#pragma unroll
  for (int i = 0; i < chunk_rows; ++i) {
    float sums[2] = {};
#pragma unroll
    for (int j = 0; j < i; j += 4) {
      const float4 loaded = *reinterpret_cast<const float4*>(&key_gram[i][j]);
      const float overlaps[4] = {loaded.x, loaded.y, loaded.z, loaded.w};
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        if (j + k < i) sums[k % 2] = fmaf(overlaps[k], inverse[j + k], sums[k % 2]);
      }
    }
    inverse[i] = (lane == i ? 1.0F : 0.0F) - __shfl_sync(whole_warp, beta, i) * (sums[0] + sums[1]);
    const float decay = __expf(__shfl_sync(whole_warp, exponent, i) - exponent);
    const uint32_t both = lane <= i ? pack_halves(inverse[i] * decay * beta, query_gram[i][lane] * decay) : 0;
    const uint32_t pair = __byte_perm(both, __shfl_xor_sync(whole_warp, both, 1), odd ? 0x3276 : 0x5410);
    *reinterpret_cast<uint32_t*>(weights.triangles + chunk_offset(i, byte)) = pair;
  }
}

// A block for each key head and chunk, with a warp for the queries, the keys and each value head.
__global__ void __launch_bounds__(max_prepare_warps * 32, 2) prepare_kernel(const __grid_constant__ PrefillCall call) {
  __shared__ __align__(128) KeyChunk chunk;
  __shared__ __align__(16) Gram grams[2];
  const DeltaConfig& config = call.layer.config;
  const int warp = uniform_warp_index();
  const int warp_count = blockDim.x / 32;
  const int sharing = config.value_head_count / config.key_head_count;
  const auto value_head = [&](int i) {
    return config.tiled_heads ? i * config.key_head_count + blockIdx.x : blockIdx.x * sharing + i;
  };
  await_inputs();

  for (int task = warp; task < value_stream + sharing; task += warp_count) {
    const int head = value_head(max(task - value_stream, 0));
    std::byte* target = task == query_stream ? chunk.queries
                        : task == key_stream ? chunk.keys
                                             : call.values(own_chunk(), head).values;
    convolve(call, min(task, int{value_stream}), head, target);
  }
  __syncthreads();
  if (warp < value_stream) {
    multiply_by_keys(shared_address(warp == query_stream ? chunk.queries : chunk.keys), shared_address(chunk.keys),
                     grams[warp]);
  }
  __syncthreads();
  if (warp < value_stream) {
    auto* target = reinterpret_cast<uint4*>(&call.keys(own_chunk(), blockIdx.x));
    for (unsigned i = threadIdx.x; i < sizeof(KeyChunk) / sizeof(uint4); i += value_stream * 32) {
      target[i] = reinterpret_cast<const uint4*>(&chunk)[i];
    }
    return;
  }
  for (int i = warp - value_stream; i < sharing; i += warp_count - value_stream) {
    weigh(call, value_head(i), grams[key_stream], grams[query_stream]);
  }
}

// Scan ----------------------------------------------------------------------------------------------------------------

constexpr int scan_threads = 128;
constexpr int stage_count = 3;

struct Stage {
  KeyChunk key;
  std::byte values[chunk_line_bytes];
  ChunkWeights weights;
};

template <int bytes>
__device__ __forceinline__ void copy_together(uint32_t destination, const void* source) {
#pragma unroll
  for (int first = 0; first < bytes; first += scan_threads * 16) {
    const int offset = first + threadIdx.x * 16;
    if (first + scan_threads * 16 <= bytes || offset < bytes) {
      copy_async(destination + offset, static_cast<const std::byte*>(source) + offset);
    }
  }
}

// One warp moves its strip of the state over a chunk:
//   R = T (V - diag(decay_from_start) K S),  O = diag(decay_from_start) Q S + A R,
//   S = decay S + K^T diag(decay_to_end) R,  with T and A the two triangles.
__device__ __forceinline__ void scan_chunk(const Stage& stage, StateStrip& state, std::byte* output) {
  const uint32_t keys = shared_address(stage.key.keys);
  const uint32_t queries = shared_address(stage.key.queries);
  const uint32_t triangles = shared_address(stage.weights.triangles);
  const Blocks down = Blocks::down();
  const Blocks along = Blocks::along();
  const int quad = lane_index() / 4;
  const int pair = lane_index() % 4 * 2;
  uint32_t loaded[4];

  float recalled[4][4] = {};     // (K S)^T, by 8 tokens.
  float readouts[2][2][4] = {};  // By 16 tokens and 8 columns.
#pragma unroll
  for (int step = 0; step < width / 16; ++step) {
    uint32_t rounded[4];
    state.round(step, rounded);
#pragma unroll
    for (int block = 0; block < 2; ++block) {
      load_matrices(loaded, along.at(keys, block, step));
      mma_half(recalled[2 * block], rounded, loaded[0], loaded[1]);
      mma_half(recalled[2 * block + 1], rounded, loaded[2], loaded[3]);
      load_matrices(loaded, down.at(queries, block, step));
      mma_half(readouts[block][0], loaded, rounded[0], rounded[2]);
      mma_half(readouts[block][1], loaded, rounded[1], rounded[3]);
    }
  }

  uint32_t errors[2][4];
#pragma unroll
  for (int block = 0; block < 2; ++block) {
    load_matrices_transposed(loaded, along.at(shared_address(stage.values), block, warp_index()));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int tile = 2 * block + i / 2;
      const float2 decay = *reinterpret_cast<const float2*>(&stage.weights.decay_from_start[tile * 8 + pair]);
      const float2 value = __half22float2(as_halves(loaded[i]));
      errors[block][i] = pack_halves(fmaf(-decay.x, recalled[tile][i % 2 * 2], value.x),
                                     fmaf(-decay.y, recalled[tile][i % 2 * 2 + 1], value.y));
    }
  }

  uint32_t corrections[2][4];
  uint32_t lasting[2][4];
#pragma unroll
  for (int block = 0; block < 2; ++block) {
    float sums[2][4] = {};
#pragma unroll
    for (int step = 0; step <= block; ++step) {
      load_matrices(loaded, along.at(triangles, block, step));
      mma_half(sums[0], errors[step], loaded[0], loaded[1]);
      mma_half(sums[1], errors[step], loaded[2], loaded[3]);
    }
    to_operand(corrections[block], sums[0], sums[1]);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      sums[i / 4][i % 4] *= stage.weights.decay_to_end[block * 16 + i / 4 * 8 + pair + i % 2];
    }
    to_operand(lasting[block], sums[0], sums[1]);
  }

  state.scale(stage.weights.decay_from_start[chunk_rows - 1]);
#pragma unroll
  for (int block = 0; block < 2; ++block) {
#pragma unroll
    for (int step = 0; step < width / 16; ++step) {
      load_matrices_transposed(loaded, down.at(keys, block, step));
      mma_half(state.tiles[2 * step], lasting[block], loaded[0], loaded[1]);
      mma_half(state.tiles[2 * step + 1], lasting[block], loaded[2], loaded[3]);
    }
  }

#pragma unroll
  for (int block = 0; block < 2; ++block) {
    float (&sums)[2][4] = readouts[block];
#pragma unroll
    for (int i = 0; i < 8; ++i) sums[i / 4][i % 4] *= stage.weights.decay_from_start[block * 16 + i % 4 / 2 * 8 + quad];
#pragma unroll
    for (int step = 0; step <= block; ++step) {
      load_matrices(loaded, down.at(triangles, block, 2 + step));
      mma_half(sums[0], loaded, corrections[step][0], corrections[step][2]);
      mma_half(sums[1], loaded, corrections[step][1], corrections[step][3]);
    }
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      std::byte* target = output + (block * 16 + i * 4 + quad) * line_bytes + warp_index() * 32 + pair * 4;
      *reinterpret_cast<uint2*>(target) = pack_halves(float4{sums[0][i], sums[0][i + 1], sums[1][i], sums[1][i + 1]});
    }
  }
}

// A block for each half of each value head's columns.
__global__ void __launch_bounds__(scan_threads, 1) scan_kernel(const __grid_constant__ PrefillCall call) {
  extern __shared__ __align__(128) std::byte stage_bytes[];
  Stage* stages = reinterpret_cast<Stage*>(stage_bytes);
  const int head = blockIdx.y;
  const int key_head = call.layer.config.key_head(head);
  const int line = blockIdx.x * chunk_line_bytes;
  const auto request = [&](int chunk) {
    if (chunk < call.chunk_count) {
      Stage& stage = stages[chunk % stage_count];
      const ValueChunk& values = call.values(chunk, head);
      copy_together<sizeof(KeyChunk)>(shared_address(&stage.key), &call.keys(chunk, key_head));
      copy_together<chunk_line_bytes>(shared_address(stage.values), values.values + line);
      copy_together<sizeof(ChunkWeights)>(shared_address(&stage.weights), &values.weights);
    }
    commit_copies();
  };
  float4* home = StateStrip::home(call.state(head), blockIdx.x * (scan_threads / 32) + warp_index());
  await_inputs();

  for (int chunk = 0; chunk < stage_count - 1; ++chunk) request(chunk);
  StateStrip state;
  state.load(home);
#pragma unroll 1
  for (int chunk = 0; chunk < call.chunk_count; ++chunk) {
    await_copies<stage_count - 2>();
    __syncthreads();
    request(chunk + stage_count - 1);
    scan_chunk(stages[chunk % stage_count], state, call.values(chunk, head).values + line);
  }
  state.store(home);
}

// Finish --------------------------------------------------------------------------------------------------------------

constexpr int finish_warps = 8;

// One warp shifts the last inputs of one stream into a head's history.
__device__ __forceinline__ void keep_history(const PrefillCall& call, int stream, int head) {
  const int count = call.step.row_count;
  HeadState& state = call.state(head);
  int rows[history_rows];
  float4 values[history_rows];
#pragma unroll
  for (int i = 0; i < history_rows; ++i) rows[i] = max(count - history_rows + i, 0);
  RowReader(call.mixed, stream_group(call.layer.config, stream, head)).read(rows, values);
#pragma unroll
  for (int i = 0; i < history_rows; ++i) {
    if (count + i < history_rows) values[i] = lane_part(state.history[count + i][stream]);
    lane_part(state.history[i][stream]) = values[i];
  }
}

// A block for each value head and chunk.
__global__ void __launch_bounds__(finish_warps * 32, 4) finish_kernel(const __grid_constant__ PrefillCall call) {
  constexpr int batch = chunk_rows / finish_warps;
  const int head = blockIdx.x;
  const int warp = uniform_warp_index();
  const int lane = lane_index();
  const RowReader reader(call.gate, head);
  const OperandWriter writer(call.output, head);
  const float4 norm = lane_part(call.layer.norm);
  const int first_row = blockIdx.y * chunk_rows + warp * batch;
  const auto* source =
      reinterpret_cast<const uint32_t*>(call.values(blockIdx.y, head).values + lane / 16 * chunk_line_bytes +
                                        warp * batch * line_bytes + lane / 4 % 4 * 32) +
      lane % 2 * 4 + lane / 2 % 2;
  await_inputs();

  int rows[batch];
  uint2 readouts[batch];
  float4 values[batch];
#pragma unroll
  for (int i = 0; i < batch; ++i) {
    rows[i] = min(first_row + i, call.step.row_count - 1);
    readouts[i] = {source[i * line_bytes / 4], source[i * line_bytes / 4 + 2]};
  }
  reader.read(rows, values);
#pragma unroll
  for (int i = 0; i < batch; ++i) values[i] = gated_output(unpack_halves(readouts[i]), values[i], norm, call.epsilon);
#pragma unroll
  for (int i = 0; i < batch; ++i) {
    if (first_row + i < call.step.row_count) writer.write(first_row + i, values[i]);
  }
  if (blockIdx.y == 0 && warp < convolved_streams) keep_history(call, warp, head);
}

}  // namespace

void prefill(const Queue& queue, const DeltaCall& call) {
  const DeltaConfig& config = call.layer.config;
  const int chunk_count = divide_up(call.step.row_count, chunk_rows);
  auto* key_chunks = reinterpret_cast<KeyChunk*>(call.scratch);
  const PrefillCall parameters = {call, chunk_count, key_chunks,
                                  reinterpret_cast<ValueChunk*>(key_chunks + chunk_count * config.key_head_count)};
  const int prepare_warps = std::min(value_stream + config.value_head_count / config.key_head_count, max_prepare_warps);
  launch(queue, prepare_kernel, {dim3(config.key_head_count, chunk_count), prepare_warps * 32}, parameters);
  launch(queue, scan_kernel, {dim3(2, config.value_head_count), scan_threads, stage_count * sizeof(Stage)}, parameters);
  launch(queue, finish_kernel, {dim3(config.value_head_count, chunk_count), finish_warps * 32}, parameters);
}

}  // namespace pergola::cuda::delta

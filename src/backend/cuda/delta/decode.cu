// A decode step: one block for each run and value head, with the head's state in its registers. Every row is checked
// against exactly the state that committing its ancestors would give, by the same instructions, which is what makes
// results independent of the tree. With only eight warps, time goes by the length of each warp's chain of instructions
// after await_inputs, so all that can be is done before it.
#include "backend/cuda/delta/head.cuh"
#include "core/error.h"

namespace pergola::cuda::delta {
namespace {

constexpr int warp_count = width / StateStrip::columns;
constexpr int thread_count = warp_count * 32;
constexpr int stream_count = convolved_streams + 1;
constexpr int stream_warps = warp_count / stream_count;

// What moves the state over each row: first of the accepted path, then of the new rows.
struct Updates {
  // By row, the query and the key, padded to spread over the banks.
  alignas(16) uint16_t vectors[max_tree_rows][value_stream][width + 8];
  alignas(16) uint32_t corrections[max_tree_rows][width];  // As in the log. A row's fp32 value until it is verified.
  float decays[max_tree_rows];
};

// The committed state, or a row.
struct alignas(16) Node {
  uint64_t children;  // Their rows, in four bits each.
  int child_count;
  uint32_t path;  // A bit for each row.
};

struct Tree {
  Node nodes[1 + max_tree_rows];
  uint32_t parents;              // A bit for each node that has children.
  uchar4 window[max_tree_rows];  // By row: what its convolution reads of `inputs`, oldest first.
};

struct Shared {
  Updates updates;
  union {
    alignas(16) uint16_t inputs[history_rows + max_tree_rows][convolved_streams][width];
    alignas(16) float readouts[max_tree_rows][width];  // Of the decayed state before the row's own update.
  };
  alignas(16) uint16_t gates[max_tree_rows][width];
  alignas(16) float norm[width];
  float4 taps[convolved_streams][4][32];
  float row_scales[max_tree_rows];
  float scalars[2][max_tree_rows];  // The unscaled products a and b.
  float betas[max_tree_rows];
  Tree tree;
};

// sums (16 x 8) += a (16 x 8, half) times b (8 x 8, half).
__device__ __forceinline__ void mma_short(float (&sums)[4], const uint32_t (&a)[2], uint32_t b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(b));
}

__device__ __forceinline__ uint32_t to_two_halves(float value) {
  return pack_halves(value, value - __half2float(__float2half_rn(value)));
}
__device__ __forceinline__ float from_two_halves(uint32_t word) {
  const float2 parts = __half22float2(as_halves(word));
  return parts.x + parts.y;
}

// The first of a thread's two columns of the state; the other is 8 further.
__device__ __forceinline__ int own_column() { return warp_index() * StateStrip::columns + lane_index() / 4; }

// S = decay * S + key * correction^T. The tensor cores get the key eight times over, and the two halves of the
// correction against the first two copies.
__device__ __forceinline__ void advance(StateStrip& state, const Updates& updates, int row) {
  const uint32_t* corrections = &updates.corrections[row][own_column()];
  const bool first = lane_index() % 4 == 0;
  const uint32_t correction[2] = {first ? corrections[0] : 0, first ? corrections[8] : 0};
  const uint32_t key = shared_address(&updates.vectors[row][key_stream][lane_index() / 8 * 8]);
  uint32_t keys[width / 32][4];
#pragma unroll
  for (int i = 0; i < width / 32; ++i) load_matrices_transposed(keys[i], key + i * 64);
  state.scale(updates.decays[row]);
#pragma unroll
  for (int i = 0; i < width / 8; ++i) mma_short(state.tiles[i], correction, keys[i / 4][i % 4]);
}

// Finds the corrections and readouts of up to four rows whose parent's state this is.
__device__ __forceinline__ void verify(const StateStrip& state, Shared& shared, uint32_t rows, int count) {
  const int lane = lane_index();
  Updates& updates = shared.updates;
  const uint32_t vector = shared_address(&updates.vectors[rows >> lane % 8 / 2 * 4 & 15][lane % 2][lane / 8 * 8]);
  const int row = rows >> lane % 4 * 4 & 15;
  const bool present = lane % 4 < count;
  uint32_t* corrections = &updates.corrections[row][own_column()];
  const uint32_t values[2] = {present ? corrections[0] : 0, present ? corrections[8] : 0};
  const float decay = updates.decays[row];
  const float beta = shared.betas[row];
  float sums[2][4] = {};
#pragma unroll
  for (int i = 0; i < width / 32; ++i) {
    uint32_t vectors[4];
    load_matrices(vectors, vector + i * 64);
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      uint32_t rounded[4];
      state.round(2 * i + j, rounded);
      mma_half(sums[j], rounded, vectors[2 * j], vectors[2 * j + 1]);
    }
  }
  if (!present) return;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const auto total = [&](int stream) { return sums[0][2 * i + stream] + sums[1][2 * i + stream]; };
    corrections[8 * i] = to_two_halves(beta * fmaf(-decay, total(key_stream), __uint_as_float(values[i])));
    shared.readouts[row][own_column() + 8 * i] = decay * total(query_stream);
  }
}

__device__ __forceinline__ LoggedRow* head_log(const DeltaLayer& layer, int slot, int head) {
  return reinterpret_cast<LoggedRow*>(layer.logs.at(slot)) + head * max_tree_rows;
}

// Loads the state and commits the run's accepted path. The first warps, one for each stream, get the new history.
__device__ __forceinline__ void fold(const DeviceRun& run, HeadState& head, LoggedRow* log, Updates& updates,
                                     StateStrip& state, float4 (&history)[history_rows]) {
  const int warp = uniform_warp_index();
  const int count = run.accepted_count;
  state.load(StateStrip::home(head, warp));
  if (warp < convolved_streams) {
#pragma unroll
    for (int i = 0; i < history_rows; ++i) {
      const int source = count + i - history_rows;
      history[i] = source < 0 ? lane_part(head.history[count + i][warp])
                              : unpack_halves(lane_part(log[run.accepted[source]].inputs[warp]));
    }
#pragma unroll
    for (int i = 0; i < history_rows; ++i) lane_part(head.history[i][warp]) = history[i];
  }
  if (count == 0) return;
  for (int i = warp_count - 1 - warp; i < count; i += warp_count) {
    LoggedRow& row = log[run.accepted[i]];
    const uint2 key = lane_part(row.key);
    const uint4 correction = lane_part(row.correction);
    const float decay = row.decay;
    lane_part(updates.vectors[i][key_stream]) = key;
    lane_part(updates.corrections[i]) = correction;
    if (lane_index() == 0) updates.decays[i] = decay;
  }
  __syncthreads();
#pragma unroll 1
  for (int i = 0; i < count; ++i) advance(state, updates, i);
  state.store(StateStrip::home(head, warp));
}

// For one warp, with a lane for each node and for each row.
__device__ __forceinline__ void map_tree(const DeviceRow* rows, int count, Tree& tree) {
  const int lane = lane_index();
  const int parent = lane < count ? rows[lane].parent : -1;
  Node node = {.path = lane > 0 && lane <= count ? rows[lane - 1].ancestors : 0};
  for (int row = 0; row < count; ++row) {
    if (__shfl_sync(whole_warp, parent, row) + 1 == lane) node.children |= uint64_t(row) << 4 * node.child_count++;
  }
  const uint32_t parents = __ballot_sync(whole_warp, node.child_count != 0);
  const auto before = [parent](int input) {
    const int above = __shfl_sync(whole_warp, parent, max(input - history_rows, 0));
    return input >= history_rows ? above + history_rows : input - 1;
  };
  const int third = parent + history_rows;
  const int second = before(third);
  const int first = before(second);
  if (lane <= max_tree_rows) tree.nodes[lane] = node;
  if (lane < max_tree_rows) tree.window[lane] = make_uchar4(first, second, third, lane + history_rows);
  if (lane == 0) tree.parents = parents;
}

// A ProductReader of one warp's rows of a whole group, with the next row on its way while it finishes one.
class StreamReader {
 public:
  __device__ __forceinline__ StreamReader(const ProductView& view, int group, int first_row)
      : sums_(static_cast<const float*>(view.sums) + first_row * view.stride + group * width + lane_index() * 4),
        square_sums_(view.square_sums + first_row * max_hidden_groups + lane_index()),
        step_(stream_warps * view.stride),
        part_stride_(view.part_stride),
        part_count_(view.part_count),
        input_count_(view.input_count),
        input_share_(1.0F / view.input_count),
        epsilon_(view.epsilon),
        rotated_(view.output_scales != nullptr) {
    if (rotated_) scales_ = __ldg(reinterpret_cast<const uint2*>(view.output_scales + group * width) + lane_index());
    // Has the addresses computed and translated now, rather than after await_inputs.
    prefetch(sums_);
    prefetch(square_sums_);
  }

  __device__ __forceinline__ void request() {
    static_assert(max_hidden_groups == 2 * 32);
#pragma unroll
    for (int i = 0; i < batch; ++i) {
      if (i == 0 || i < part_count_) parts_[i] = part(i);
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if ((lane_index() + 32 * i) * group_size < input_count_) squares_[i] = square_sums_[32 * i];
    }
  }

  // Returns the row that was requested, and requests the next if there are `more`.
  __device__ __forceinline__ float4 next(bool more, float& row_scale) {
    float4 sums = (parts_[0] + parts_[1]) + (parts_[2] + parts_[3]);
    const float squares = squares_[0] + squares_[1];
#pragma unroll 1
    for (int i = batch; i < part_count_; ++i) sums = sums + part(i);
    sums_ += step_;
    square_sums_ += stream_warps * max_hidden_groups;
    if (more) request();
    const auto scale = [&] { return row_scale = rsqrtf(fmaf(warp_sum(squares), input_share_, epsilon_)); };
    // Each branch has both chains of shuffles, so that they interleave.
    return rotated_ ? hadamard(sums) * unpack_halves(scales_) * scale() : sums * scale();
  }

 private:
  static constexpr int batch = 4;

  __device__ __forceinline__ float4 part(int index) const {
    return *reinterpret_cast<const float4*>(sums_ + index * part_stride_);
  }

  const float* sums_;
  const float* square_sums_;
  int step_, part_stride_, part_count_, input_count_;
  float input_share_, epsilon_;
  bool rotated_;
  uint2 scales_ = {};
  float4 parts_[batch] = {};  // Those that do not exist stay zero.
  float squares_[2] = {};
};

// Eight threads sum each row's a, and eight its b.
class ScalarReader {
 public:
  __device__ __forceinline__ ScalarReader(const DeltaCall& call, int first_row, int count) {
    const ProductView& view = which() == 0 ? call.a : call.b;
    source_ = static_cast<const float*>(view.sums) + (first_row + row()) * view.stride + blockIdx.x +
              threadIdx.x % 8 * view.part_stride;
    stride_ = 8 * view.part_stride;
    count_ = row() < count ? divide_up<int>(view.part_count - threadIdx.x % 8, 8) : 0;
    prefetch(source_);
  }

  __device__ __forceinline__ float2 request() const {
    return {count_ > 0 ? source_[0] : 0, count_ > 1 ? source_[stride_] : 0};
  }

  __device__ __forceinline__ void finish(float2 pending, Shared& shared) const {
    float sum = pending.x + pending.y;
#pragma unroll 1
    for (int i = 2; i < count_; ++i) sum += source_[i * stride_];
    sum = warp_sum<8>(sum);
    if (threadIdx.x % 8 == 0) shared.scalars[which()][row()] = sum;
  }

 private:
  // The last warps, which have the least else to read, take the first rows.
  __device__ __forceinline__ static int row() { return max_tree_rows - 1 - threadIdx.x / 16; }
  __device__ __forceinline__ static int which() { return threadIdx.x / 8 % 2; }

  const float* source_;
  int stride_, count_;
};

// Inputs are rounded to half precision at once, since that is how the log keeps them.
__device__ __forceinline__ void read_inputs(StreamReader& reader, int stream, int first, int count, Shared& shared) {
  uint16_t* target = stream == gate_stream ? shared.gates[0] : shared.inputs[history_rows][stream];
  const int target_stride = stream == gate_stream ? width : convolved_streams * width;
#pragma unroll 1
  for (int row = first; row < count; row += stream_warps) {
    float row_scale = 0;
    lane_part(target + row * target_stride) = pack_halves(reader.next(row + stream_warps < count, row_scale));
    if (stream == gate_stream && lane_index() == 0) shared.row_scales[row] = row_scale;
  }
}

template <int batch>
__device__ __forceinline__ void convolve(int stream, int first, int count, Shared& shared) {
  Taps taps;
#pragma unroll
  for (int i = 0; i < 4; ++i) taps.channels[i] = shared.taps[stream][i][lane_index()];
  const auto input = [&](int index) { return unpack_halves(lane_part(shared.inputs[index][stream])); };
#pragma unroll 1
  for (; first < count; first += batch * stream_warps) {
    int rows[batch];
    float4 outputs[batch];
#pragma unroll
    for (int i = 0; i < batch; ++i) {
      rows[i] = first + i * stream_warps < count ? first + i * stream_warps : first;
      const uchar4 window = shared.tree.window[rows[i]];
      outputs[i] = taps.apply(input(window.x), input(window.y), input(window.z), input(window.w));
    }
    if (stream == value_stream) {
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        reinterpret_cast<float4&>(lane_part(shared.updates.corrections[rows[i]])) = outputs[i];
      }
      continue;
    }
#pragma unroll
    for (int i = 0; i < batch; ++i) outputs[i] = outputs[i] * inverse_length(outputs[i]);
#pragma unroll
    for (int i = 0; i < batch; ++i) lane_part(shared.updates.vectors[rows[i]][stream]) = pack_halves(outputs[i]);
  }
}

// For one warp.
__device__ __forceinline__ void log_inputs(Shared& shared, int count, LoggedRow* log) {
#pragma unroll 2
  for (int row = 0; row < count; ++row) {
#pragma unroll
    for (int stream = 0; stream < convolved_streams; ++stream) {
      lane_part(log[row].inputs[stream]) = lane_part(shared.inputs[history_rows + row][stream]);
    }
  }
}

// Visits each node that has children, and verifies them all from its state: a leaf's own state is never formed. To
// change branches it starts again from the committed state.
__device__ __forceinline__ void walk_tree(StateStrip& state, const float4* committed, Shared& shared) {
  uint32_t applied = 0;
#pragma unroll 1
  for (uint32_t nodes = shared.tree.parents; nodes != 0; nodes &= nodes - 1) {
    Node node = shared.tree.nodes[__ffs(nodes) - 1];
    if ((applied & ~node.path) != 0) {
      state.load(committed);
      applied = 0;
    }
    __syncwarp();
#pragma unroll 1
    for (uint32_t rows = node.path & ~applied; rows != 0; rows &= rows - 1) {
      advance(state, shared.updates, __ffs(rows) - 1);
    }
    applied = node.path;
#pragma unroll 1
    for (; node.child_count > 0; node.child_count -= 4, node.children >>= 16) {
      verify(state, shared, static_cast<uint32_t>(node.children), node.child_count);
    }
  }
}

// For one warp: adds the row's own update to its readout, and logs it.
__device__ __forceinline__ float4 finish_readout(Shared& shared, int row, LoggedRow& logged) {
  Updates& updates = shared.updates;
  const uint2 key = lane_part(updates.vectors[row][key_stream]);
  const uint4 words = lane_part(updates.corrections[row]);
  // Both have unit length, so one reduction in fixed point can stand for five shuffles.
  constexpr float unit = 1 << 30;
  const float share = fixed_dot(unpack_halves(key), unpack_halves(lane_part(updates.vectors[row][query_stream])));
  const float overlap = __reduce_add_sync(whole_warp, __float2int_rn(share * unit)) * (1 / unit);
  const float4 readout = lane_part(shared.readouts[row]);
  lane_part(logged.key) = key;
  lane_part(logged.correction) = words;
  if (lane_index() == 0) logged.decay = updates.decays[row];
  return {fmaf(from_two_halves(words.x), overlap, readout.x), fmaf(from_two_halves(words.y), overlap, readout.y),
          fmaf(from_two_halves(words.z), overlap, readout.z), fmaf(from_two_halves(words.w), overlap, readout.w)};
}

__global__ void __launch_bounds__(thread_count, 2) decode_kernel(const __grid_constant__ DeltaCall call) {
  __shared__ Shared shared;
  release_dependents();
  const DeltaLayer& layer = call.layer;
  const DeviceRun& run = call.step.runs[blockIdx.y];
  const int head = blockIdx.x;
  const int first_row = run.first_row;
  const int count = run.row_count;
  // Two warps share each stream, taking its rows in turn.
  const int warp = uniform_warp_index();
  const int stream = warp % stream_count;
  const int turn = warp / stream_count;
  const int group = stream_group(layer.config, stream, head);
  HeadState& committed = head_state(layer, run.slot, head);
  LoggedRow* log = head_log(layer, run.slot, head);

  const OperandWriter writer(call.output, head);
  const float rate = layer.decay[head];
  const float time_bias = layer.time_bias[head];
  if (turn == 1 && stream != gate_stream) {
    const auto* taps = reinterpret_cast<const float4*>(layer.convolution) + group * width + lane_index() * 4;
#pragma unroll
    for (int i = 0; i < 4; ++i) copy_async(shared_address(&shared.taps[stream][i][lane_index()]), taps + i);
  } else if (warp == gate_stream) {
    copy_async(shared_address(&lane_part(shared.norm)), layer.norm + lane_index() * 4);
    map_tree(call.step.rows + first_row, count, shared.tree);
  }
  commit_copies();
  // No other kernel of a run touches this layer's state, so even its store may hide behind the projection.
  StateStrip state;
  float4 history[history_rows];
  fold(run, committed, log, shared.updates, state, history);
  if (warp < convolved_streams) {
#pragma unroll
    for (int i = 0; i < history_rows; ++i) lane_part(shared.inputs[i][stream]) = pack_halves(history[i]);
  }
  StreamReader reader(stream == gate_stream ? call.gate : call.mixed, group, first_row + turn);
  const ScalarReader scalar_reader(call, first_row, count);
  await_copies<0>();
  __syncthreads();

  await_inputs();
  if (turn < count) reader.request();
  const float2 scalars = scalar_reader.request();
  read_inputs(reader, stream, turn, count, shared);
  if (warp_count - 1 - warp < divide_up(count, 2)) scalar_reader.finish(scalars, shared);
  __syncthreads();
  if (stream != gate_stream) {
    count <= stream_warps ? convolve<1>(stream, turn, count, shared) : convolve<3>(stream, turn, count, shared);
  } else if (turn == 1) {
    log_inputs(shared, count, log);
  } else if (const int row = lane_index(); row < count) {
    const float scale = shared.row_scales[row];
    shared.updates.decays[row] = expf(log_decay(rate, fmaf(shared.scalars[0][row], scale, time_bias)));
    shared.betas[row] = sigmoid(shared.scalars[1][row] * scale);
  }
  __syncthreads();
  walk_tree(state, StateStrip::home(committed, warp), shared);
  __syncthreads();
#pragma unroll 1
  for (int row = warp; row < count; row += warp_count) {
    const float4 gate = unpack_halves(lane_part(shared.gates[row]));
    const float4 norm = lane_part(shared.norm);
    writer.write(first_row + row, gated_output(finish_readout(shared, row, log[row]), gate, norm, call.epsilon));
  }
}

struct SettleCall {
  const DeviceRun* runs;
  DeltaLayer layer;
};

// It never releases its dependents early: they may read the state before they wait.
__global__ void __launch_bounds__(thread_count, 2) settle_kernel(const __grid_constant__ SettleCall call) {
  __shared__ Updates updates;
  await_inputs();
  const DeviceRun& run = call.runs[blockIdx.y];
  if (run.accepted_count == 0) return;
  StateStrip state;
  float4 history[history_rows];
  fold(run, head_state(call.layer, run.slot, blockIdx.x), head_log(call.layer, run.slot, blockIdx.x), updates, state,
       history);
}

}  // namespace

void decode(const Queue& queue, const DeltaCall& call) {
  if (call.mixed.half_precision || call.mixed.square_sums == nullptr) {
    throw Error("a DeltaNet decode step needs fp32 products of a normed input");
  }
  launch(queue, decode_kernel, {dim3(call.layer.config.value_head_count, call.step.run_count), thread_count}, call);
}

}  // namespace pergola::cuda::delta

namespace pergola::cuda {

void recur(const Queue& queue, const DeltaCall& call) {
  if (call.a.output_scales != nullptr || call.b.output_scales != nullptr) {
    throw Error("this model's in_proj_a and in_proj_b are quantized to EXL3, which only the CPU back end can run");
  }
  if (call.step.run_count == 0) return;
  if (call.step.kind == StepKind::prefill) {
    delta::prefill(queue, call);
  } else {
    delta::decode(queue, call);
  }
}

void settle_states(const Queue& queue, const StepView& step, const DeltaLayer& layer) {
  if (step.run_count == 0) return;
  launch(queue, delta::settle_kernel, {dim3(layer.config.value_head_count, step.run_count), delta::thread_count},
         delta::SettleCall{step.runs, layer});
}

}  // namespace pergola::cuda

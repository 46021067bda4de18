// A decode step: one block for each run and value head, with the head's state in its registers. Every row is checked
// against exactly the state that committing its ancestors would give, by the same instructions, which is what makes
// results independent of the tree.
#include "backend/cuda/delta/head.cuh"
#include "core/error.h"

namespace pergola::cuda::delta {
namespace {

constexpr int warp_count = 8;
constexpr int thread_count = warp_count * 32;
constexpr int stream_count = convolved_streams + 1;
constexpr int stream_warps = warp_count / stream_count;

// What moves the state over each row: first of the accepted path, then of the new rows.
struct Updates {
  alignas(16) float keys[max_tree_rows][width];
  alignas(16) float corrections[max_tree_rows][width];  // A row's value, until the row is verified.
  float decays[max_tree_rows];
};

// Nodes are numbered from the committed state, 0, so that row i is node i + 1.
struct Tree {
  uint16_t children[max_tree_rows + 1];  // By node, a bit for each row.
  uint16_t path[max_tree_rows + 1];      // The same.
  uint32_t parents;                      // A bit for each node that has children.
  uchar4 window[max_tree_rows];          // By row: what its convolution reads of `inputs`, oldest first.
};

// Two of these fit in the 100 KB of a GeForce multiprocessor.
struct Shared {
  Updates updates;
  alignas(16) float queries[max_tree_rows][width];
  union {
    alignas(16) uint16_t inputs[history_rows + max_tree_rows][convolved_streams][width];
    alignas(16) float readouts[max_tree_rows][width];  // Of the decayed state before the row's own update.
  };
  alignas(16) uint16_t gates[max_tree_rows][width];
  float4 taps[convolved_streams][4][32];
  float row_scales[max_tree_rows];
  float time_and_beta[max_tree_rows][2];
  Tree tree;
};
static_assert(sizeof(Shared) <= 49 * 1024);

// A thread's 4 columns by 16 keys of the state. A warp has all the keys of 16 columns, so the recurrence needs no
// barrier between warps.
class StateTile {
 public:
  __device__ __forceinline__ explicit StateTile(HeadState& state) : home_(&state.matrix[first_column()][first_key()]) {
    load();
  }

  __device__ __forceinline__ void load() {
#pragma unroll
    for (int i = 0; i < 16; ++i) cells_[i / 4][i % 4] = *home(i / 4, i % 4);
  }

  __device__ __forceinline__ void store() const {
#pragma unroll
    for (int i = 0; i < 16; ++i) *home(i / 4, i % 4) = cells_[i / 4][i % 4];
  }

  __device__ __forceinline__ void advance(const Updates& updates, int row) {
    const float decay = updates.decays[row];
    const float4 loaded = *reinterpret_cast<const float4*>(&updates.corrections[row][first_column()]);
    const float corrections[4] = {loaded.x, loaded.y, loaded.z, loaded.w};
#pragma unroll
    for (int piece = 0; piece < 4; ++piece) {
      const float4 key = key_piece(updates.keys[row], piece);
#pragma unroll
      for (int column = 0; column < 4; ++column) {
        const float4 kept = cells_[column][piece] * decay;
        const float correction = corrections[column];
        cells_[column][piece] = {fmaf(key.x, correction, kept.x), fmaf(key.y, correction, kept.y),
                                 fmaf(key.z, correction, kept.z), fmaf(key.w, correction, kept.w)};
      }
    }
  }

  // Finds the correction and the readout of a row whose parent's state this is.
  __device__ __forceinline__ void verify(Shared& shared, int row) const {
    const int column = first_column() + lane_index() % 4;
    const bool has_readout = (lane_index() & 4) != 0;
    const float value = has_readout ? 0 : shared.updates.corrections[row][column];
    const float decay = shared.updates.decays[row];
    const float beta = shared.time_and_beta[row][1];
    float sums[8] = {};
#pragma unroll
    for (int piece = 0; piece < 4; ++piece) {
      const float4 key = key_piece(shared.updates.keys[row], piece);
      const float4 query = key_piece(shared.queries[row], piece);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float4 a = cells_[i % 4][piece];
        const float4 b = i < 4 ? key : query;
        sums[i] = fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sums[i]))));
      }
    }
    // Each of the eight lanes that share these columns ends with one whole sum.
#pragma unroll
    for (int distance = 4; distance > 0; distance /= 2) {
      const bool upper = (lane_index() & distance) != 0;
#pragma unroll
      for (int i = 0; i < distance; ++i) {
        const float given = upper ? sums[i] : sums[i + distance];
        sums[i] = (upper ? sums[i + distance] : sums[i]) + __shfl_xor_sync(whole_warp, given, distance);
      }
    }
    float* target = has_readout ? shared.readouts[row] : shared.updates.corrections[row];
    target[column] = has_readout ? decay * sums[0] : beta * fmaf(-decay, sums[0], value);
  }

 private:
  __device__ __forceinline__ static int first_column() { return threadIdx.x / 8 * 4; }
  __device__ __forceinline__ static int first_key() { return threadIdx.x % 8 * 4; }
  __device__ __forceinline__ static float4 key_piece(const float* row, int piece) {
    return *reinterpret_cast<const float4*>(row + first_key() + piece * 32);
  }
  __device__ __forceinline__ float4* home(int column, int piece) const {
    return reinterpret_cast<float4*>(home_ + column * width + piece * 32);
  }

  float* home_;
  float4 cells_[4][4];
};

__device__ __forceinline__ LoggedRow* head_log(const DeltaLayer& layer, int slot, int head) {
  return reinterpret_cast<LoggedRow*>(layer.logs.at(slot)) + head * max_tree_rows;
}

// Commits the run's accepted path. The first warps, one for each stream, get the history that results.
__device__ __forceinline__ void fold(const DeviceRun& run, HeadState& state, LoggedRow* log, Updates& updates,
                                     StateTile& tile, float4 (&history)[history_rows]) {
  const int count = run.accepted_count;
  if (warp_index() < convolved_streams) {
    const int stream = warp_index();
#pragma unroll
    for (int i = 0; i < history_rows; ++i) {
      const int source = count + i - history_rows;
      history[i] = source < 0 ? lane_part(state.history[count + i][stream])
                              : unpack_halves(lane_part(log[run.accepted[source]].inputs[stream]));
    }
#pragma unroll
    for (int i = 0; i < history_rows; ++i) lane_part(state.history[i][stream]) = history[i];
  }
  if (count == 0) return;
  for (int i = warp_count - 1 - warp_index(); i < count; i += warp_count) {
    const LoggedRow& row = log[run.accepted[i]];
    const float4 key = lane_part(row.key);
    const float4 correction = lane_part(row.correction);
    const float decay = row.decay;
    lane_part(updates.keys[i]) = key;
    lane_part(updates.corrections[i]) = correction;
    if (lane_index() == 0) updates.decays[i] = decay;
  }
  __syncthreads();
#pragma unroll 1
  for (int i = 0; i < count; ++i) tile.advance(updates, i);
  tile.store();
}

// For one warp.
__device__ __forceinline__ void map_tree(const DeviceRow* rows, int count, Tree& tree) {
  const int lane = lane_index();
  const int parent = lane < count ? rows[lane].parent : -1;
  const uint32_t path = lane < count ? rows[lane].ancestors : 0;
  uint32_t children = 0;
  for (int row = 0; row < count; ++row) children |= __shfl_sync(whole_warp, parent, row) + 1 == lane ? 1U << row : 0;
  const uint32_t parents = __ballot_sync(whole_warp, children != 0);
  const auto before = [parent](int input) {
    const int above = __shfl_sync(whole_warp, parent, max(input - history_rows, 0));
    return input >= history_rows ? above + history_rows : input - 1;
  };
  const int third = parent + history_rows;
  const int second = before(third);
  const int first = before(second);
  if (lane <= max_tree_rows) tree.children[lane] = children;
  if (lane < max_tree_rows) {
    tree.path[lane + 1] = path;
    tree.window[lane] = make_uchar4(first, second, third, lane + history_rows);
  }
  if (lane == 0) {
    tree.path[0] = 0;
    tree.parents = parents;
  }
}

// Finishes the products. Inputs are rounded to half precision at once, since that is how the log keeps them.
__device__ __forceinline__ void read_inputs(const DeltaCall& call, const RowReader& reader, int first_row, int count,
                                            LoggedRow* log, Shared& shared) {
  // Eight threads sum each row's a, and eight its b.
  const int scalar_row = threadIdx.x / 16;
  const int which = threadIdx.x / 8 % 2;
  const ProductView& scalars = which == 0 ? call.a : call.b;
  const int scalar_source = first_row + min(scalar_row, count - 1);
  float scalar = partial_sum(scalars, threadIdx.x % 8, scalar_source, blockIdx.x);

  const int stream = warp_index() % stream_count;
#pragma unroll 1
  for (int row = warp_index() / stream_count; row < count; row += 2 * stream_warps) {
    const int rows[2] = {first_row + row, first_row + min(row + stream_warps, count - 1)};
    float4 values[2];
    float row_scales[2];
    reader.read<4>(rows, values, row_scales);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int target = row + i * stream_warps;
      if (target >= count) break;
      const uint2 halves = pack_halves(values[i]);
      if (stream == gate_stream) {
        lane_part(shared.gates[target]) = halves;
        if (lane_index() == 0) shared.row_scales[target] = row_scales[i];
      } else {
        lane_part(shared.inputs[history_rows + target][stream]) = halves;
        lane_part(log[target].inputs[stream]) = halves;
      }
    }
  }

#pragma unroll 1
  for (int part = threadIdx.x % 8 + 8; part < scalars.part_count; part += 8) {
    scalar += partial_sum(scalars, part, scalar_source, blockIdx.x);
  }
  scalar = warp_sum<8>(scalar);
  if (threadIdx.x % 8 == 0) shared.time_and_beta[scalar_row][which] = scalar;
}

__device__ __forceinline__ void convolve(int stream, int count, Shared& shared) {
  Taps taps;
#pragma unroll
  for (int i = 0; i < 4; ++i) taps.channels[i] = shared.taps[stream][i][lane_index()];
  const auto input = [&](int index) { return unpack_halves(lane_part(shared.inputs[index][stream])); };
  float (*targets)[width] = stream == query_stream ? shared.queries
                            : stream == key_stream ? shared.updates.keys
                                                   : shared.updates.corrections;
#pragma unroll 1
  for (int row = warp_index() / stream_count; row < count; row += stream_warps) {
    const uchar4 window = shared.tree.window[row];
    const float4 output = taps.apply(input(window.x), input(window.y), input(window.z), input(window.w));
    lane_part(targets[row]) = stream == value_stream ? output : unit_length(output);
  }
}

// Visits each node that has children, and verifies them all from its state: a leaf's own state is never formed.
__device__ __forceinline__ void walk_tree(StateTile& tile, Shared& shared) {
  uint32_t applied = 0;
#pragma unroll 1
  for (uint32_t nodes = shared.tree.parents; nodes != 0; nodes &= nodes - 1) {
    const int node = __ffs(nodes) - 1;
    const uint32_t path = shared.tree.path[node];
    const uint32_t children = shared.tree.children[node];
    if ((applied & ~path) != 0) {
      tile.load();
      applied = 0;
    }
    __syncwarp();
#pragma unroll 1
    for (uint32_t rows = path & ~applied; rows != 0; rows &= rows - 1) tile.advance(shared.updates, __ffs(rows) - 1);
    applied = path;
#pragma unroll 1
    for (uint32_t rows = children; rows != 0; rows &= rows - 1) tile.verify(shared, __ffs(rows) - 1);
  }
}

__global__ void __launch_bounds__(thread_count, 2) decode_kernel(const __grid_constant__ DeltaCall call) {
  extern __shared__ __align__(16) std::byte shared_bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);
  release_dependents();

  const DeltaLayer& layer = call.layer;
  const DeviceRun& run = call.step.runs[blockIdx.y];
  const int head = blockIdx.x;
  const int first_row = run.first_row;
  const int count = run.row_count;
  const int stream = warp_index() % stream_count;
  const int group = stream_group(layer.config, stream, head);
  HeadState& state = head_state(layer, run.slot, head);
  LoggedRow* log = head_log(layer, run.slot, head);

  StateTile tile(state);
  const RowReader reader(stream == gate_stream ? call.gate : call.mixed, group);
  const OperandWriter writer(call.output, head);
  const float4 norm = lane_part(layer.norm);
  const float rate = layer.decay[head];
  const float time_bias = layer.time_bias[head];
  if (warp_index() == gate_stream) {
    map_tree(call.step.rows + first_row, count, shared.tree);
  } else if (warp_index() >= stream_count && stream != gate_stream) {
    const Taps taps = Taps::load(layer, group);
#pragma unroll
    for (int i = 0; i < 4; ++i) shared.taps[stream][i][lane_index()] = taps.channels[i];
  }
  // No other kernel of a run touches this layer's state, so even its store may hide behind the projection.
  float4 history[history_rows];
  fold(run, state, log, shared.updates, tile, history);
  if (warp_index() < convolved_streams) {
#pragma unroll
    for (int i = 0; i < history_rows; ++i) lane_part(shared.inputs[i][stream]) = pack_halves(history[i]);
  }
  __syncthreads();

  await_inputs();
  read_inputs(call, reader, first_row, count, log, shared);
  __syncthreads();
  if (stream != gate_stream) {
    convolve(stream, count, shared);
  } else if (const int row = lane_index(); warp_index() == gate_stream && row < count) {
    const auto scalar = [&](const ProductView& view, int which) {
      const float scale = view.row_scales != nullptr ? view.row_scales[first_row + row] : shared.row_scales[row];
      return shared.time_and_beta[row][which] * scale;
    };
    const float decay = expf(log_decay(rate, scalar(call.a, 0) + time_bias));
    shared.updates.decays[row] = decay;
    log[row].decay = decay;
    shared.time_and_beta[row][1] = sigmoid(scalar(call.b, 1));
  }
  __syncthreads();
  walk_tree(tile, shared);
  __syncthreads();

  for (int row = warp_index(); row < count; row += warp_count) {
    const float4 key = lane_part(shared.updates.keys[row]);
    const float4 correction = lane_part(shared.updates.corrections[row]);
    const float overlap = warp_sum(dot(key, lane_part(shared.queries[row])));
    const float4 readout = lane_part(shared.readouts[row]) + correction * overlap;
    lane_part(log[row].key) = key;
    lane_part(log[row].correction) = correction;
    writer.write(first_row + row,
                 gated_output(readout, unpack_halves(lane_part(shared.gates[row])), norm, call.epsilon));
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
  HeadState& state = head_state(call.layer, run.slot, blockIdx.x);
  StateTile tile(state);
  float4 history[history_rows];
  fold(run, state, head_log(call.layer, run.slot, blockIdx.x), updates, tile, history);
}

}  // namespace

void decode(const Queue& queue, const DeltaCall& call) {
  launch(queue, decode_kernel,
         {dim3(call.layer.config.value_head_count, call.step.run_count), thread_count, sizeof(Shared)}, call);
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

#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "backend/layout.h"
#include "backend/sampling.h"
#include "backend/step.h"
#include "formats/matrix.h"
#include "formats/model_config.h"

namespace pergola {

struct BackendOptions;
class TowerDevice;
struct TowerWeights;

// Up to four matrices that read the same input, packed as their back end likes.
class Projection {
 public:
  virtual ~Projection() = default;
};

// One layer's mixture of experts.
struct ExpertMatrices {
  Matrix router;       // [experts][hidden]
  Matrix shared_gate;  // [1][hidden]
  // The routed experts, then the shared one. The routed ones of a list have one type.
  std::vector<Matrix> gates, ups, downs;
  bool cached = false;  // The routed ones stay in host memory, and a GPU fetches them into its expert cache.
};

// A GPU's room for the routed experts that it used last, whatever their layers. Which ones are there changes no result.
struct ExpertCacheShape {
  int slot_count = 0;  // None, or at least a layer's experts.
  size_t slot_bytes = 0;
};

class Experts {
 public:
  virtual ~Experts() = default;
  // What must be projected before `mix_experts`.
  virtual const Projection& router() const = 0;
};

// Pointers in the next two types, and all `const float*` weights of the ops, are device memory.
struct AttentionLayer {
  AttentionConfig config;
  const float* query_norm = nullptr;  // Null in Llama.
  const float* key_norm = nullptr;
  // config.rotary.dimensions / 2 angles per position. Pair i turns by rotary_position[i % 3] times its frequency.
  const float* rotary_frequencies = nullptr;
  float rotary_gain = 1;  // Multiplies the sines and cosines.
  KvFormat format;
  Strided pages;
};

struct DeltaLayer {
  DeltaConfig config;
  const float* convolution = nullptr;  // [channel][tap], channels in the order q, k, v.
  const float* decay = nullptr;        // -exp(A_log), by value head.
  const float* time_bias = nullptr;
  const float* norm = nullptr;
  Strided states;  // By slot: delta_state_bytes for each value head.
  Strided logs;    // By slot: delta_log_bytes for each value head.
};

// All that the size of a back end's scratch memory depends on.
struct WorkspaceShape {
  ModelConfig config;
  int token_count = 0;  // Tokens from here on are padding, and never picked.
  int prefill_rows = 0;
  int slot_count = 0;
  int context = 0;  // The longest sequence.
  KvFormat kv_format;
  bool has_head = true;
  size_t tower_bytes = 0;  // What a vision tower needs on this device: see tower_device.h.
  ExpertCacheShape expert_cache;
};

// A point in a device's work, for other queues to wait for.
class Mark {
 public:
  virtual ~Mark() = default;
  // On the host. Throws as Backend::wait does.
  virtual void wait() const = 0;
};

// In tensor parallelism a back end's part of a sum travels as [row][hidden] in half precision, in this unit, so that
// the massive activations of real models do not overflow.
inline constexpr float part_unit = 16;

// A device with its memory and one queue of work. Calls return at once and take effect in order; host memory that
// they name must stay as it is until `wait` returns, unless a comment says otherwise. One thread at a time.
//
// A step's rows flow through three values that the back end holds in a form of its own: the fp32 *residual*, the
// *operand* of the next projection, and the *products* of the last one. Each op names the projection that it reads
// and the one that it feeds, so that rotations, scales and quantization fuse into it.
class Backend {
 public:
  virtual ~Backend() = default;

  // Memory ------------------------------------------------------------------------------------------------------------

  // Takes `bytes` from the device, once. The workspace, and all that is allocated or loaded later, comes out of it in
  // the amounts that footprint.h gives.
  virtual void reserve(size_t bytes, const WorkspaceShape& shape) = 0;
  // Zeroed, and rounded up to allocation_alignment.
  virtual std::byte* allocate(size_t bytes) = 0;
  virtual size_t allocated_bytes() const = 0;
  // Takes back all that was allocated or loaded since `allocated_bytes` gave this, to hand it out again.
  virtual void rewind(size_t bytes) = 0;
  // Host memory, outside the reserve, that lasts as long as the back end. Every back end of this kind, and the CPU's,
  // can work on it directly. Null if the system refuses.
  virtual std::byte* allocate_host(size_t bytes) = 0;

  // Loading is over when it returns: the matrices' bytes are not needed afterwards.
  virtual std::unique_ptr<Projection> load(std::span<const Matrix> matrices) = 0;
  virtual std::unique_ptr<Experts> load(const ExpertMatrices& matrices) = 0;
  // At most once. The weights and the back end must outlive it.
  virtual std::unique_ptr<TowerDevice> make_tower(const TowerWeights& weights, int max_tokens) = 0;

  // `source` is free again on return.
  virtual void upload(std::byte* destination, std::span<const std::byte> source) = 0;
  virtual void download(std::span<std::byte> destination, const std::byte* source) = 0;
  virtual void copy(std::byte* destination, const std::byte* source, size_t bytes) = 0;
  virtual void clear(std::byte* destination, size_t bytes) = 0;

  // Returns when the queue is empty. Throws DeviceError on a fault, or when the deadline passes.
  virtual void wait() = 0;

  // Between queues, inside `run` or outside ---------------------------------------------------------------------------

  // Stands for all work queued so far, until the next call. Null if that is done already.
  virtual const Mark* mark() = 0;
  // Later work starts when `mark` is reached. If that was made while its back end recorded a program, the work queued
  // here joins the recording, and must be awaited there before the program ends.
  virtual void await(const Mark* mark) = 0;
  // Copies from the memory of `allocate_host`, after the work queued so far but beside later work, which must await the
  // result before it touches `destination`. The mark holds until the next call.
  virtual const Mark* fetch(std::byte* destination, std::span<const std::byte> source) = 0;
  // Whether `gather` can read what a back end with those options has allocated.
  virtual bool reaches(const BackendOptions& other) = 0;

  // Steps -------------------------------------------------------------------------------------------------------------

  // Starts a step, copying its description. The caller then fills the returned host memory, [row][hidden], with the
  // rows' embeddings, and calls `run`.
  virtual std::span<float> begin(const Step& step) = 0;

  // Queues the ops that `ops` calls. Under one `program` number they must always be the same ops with the same
  // arguments, for the back end may replay a recording made for an earlier step of this kind and size. It never records
  // a negative one.
  virtual void run(int program, const std::function<void()>& ops) = 0;

  // Ops, inside `run`. N(x, w) is w * x / sqrt(mean(x^2) + epsilon).
  // ---------------------------------------------------

  // residual = the embeddings.
  virtual void embed() = 0;

  // residual += the product of `last`, unless that is null; operand = N(residual, weight).
  virtual void normalize(const Projection* last, const float* weight, const Projection& next) = 0;

  // products = each matrix times the operand.
  virtual void project(const Projection& projection) = 0;

  // From the products (gate, up): operand = silu(gate) * up.
  virtual void activate(const Projection& last, const Projection& next) = 0;

  // From the products (q, k, v): caches k and v, and operand = attention, gated if the layer is. With a null `next`
  // it only fills the cache.
  virtual void attend(const Projection& last, const AttentionLayer& layer, const Projection* next) = 0;

  // From the products (qkv, z, a, b): operand = the gated, normed output of the delta rule. In a decode step it first
  // folds each run's `accepted` path into the state, and logs the new rows in place of the old.
  virtual void recur(const Projection& last, const DeltaLayer& layer, const Projection& next) = 0;

  // After normalize(..., weight, experts.router()) and project(experts.router()): residual += the mixture's output.
  virtual void mix_experts(const float* weight, const Experts& experts) = 0;

  // Moves the keys and values of each run's `accepted` path to their places, in `layer_count` attention layers that
  // follow `first` at intervals of kv_page_bytes within a page. It comes before any `attend` of a step with such paths.
  virtual void settle(const AttentionLayer& first, int layer_count) = 0;

  // Folds the `accepted` paths into the state, in a step of kind settle.
  virtual void settle(const DeltaLayer& layer) = 0;

  // Adds `last` as `normalize` does, then writes N(residual, weight) to the runs' cells of `states`, [cell][hidden].
  virtual void keep(const Projection* last, const float* weight, float* states) = 0;

  // MTP's input: operand = [N(embedding, embedding_weight), N(the row's source cell, state_weight)]; residual = 0.
  virtual void join(const float* embedding_weight, const float* states, const float* state_weight,
                    const Projection& next) = 0;

  // logits = `head` times the step's output cells of `states`.
  virtual void score(const float* states, const Projection& head) = 0;

  // Adds `last` as `normalize` does, then copies the residual to the host, for `emitted`.
  virtual void emit(const Projection* last) = 0;

  // Ends a block that follows `embed` or `gather`, and leaves the residual as it was there. What the block adds is
  // written to `part`, and to `host_part` unless that is null: the product of `last`, or with null the mixture's
  // output.
  virtual void share(const Projection* last, uint16_t* part, uint16_t* host_part) = 0;

  // residual += each of `parts` in turn, which gives the same bits on every back end.
  virtual void gather(std::span<const uint16_t* const> parts) = 0;

  // Results, after `run`. Each waits for the queue, and what it returns holds until the next `begin`. -----------------

  // One draw for each of the step's outputs.
  virtual std::span<const Pick> sample(std::span<const Draw> draws) = 0;
  // [output][vocabulary_size], of a step without vocabulary groups.
  virtual void read_logits(std::span<float> logits) = 0;
  virtual std::span<const float> emitted() = 0;
};

}  // namespace pergola

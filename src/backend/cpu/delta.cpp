#include "backend/cpu/delta.h"

#include <algorithm>

#include "backend/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/delta.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace pergola::cpu::HWY_NAMESPACE {
namespace {

constexpr int size = delta_head_size;
constexpr int channels = 3 * size;  // A value head's q, k and v.
constexpr int history = convolution_taps - 1;
constexpr int slice_count = size / slice_width;
constexpr int slice_vectors = slice_width / lanes;

struct State {
  std::array<StateSlice, slice_count> slices;
  std::array<std::array<float, channels>, history> inputs;  // The oldest first.
};
static_assert(sizeof(State) == delta_state_bytes);

// What a row brings, which is also what the log keeps of it.
struct Input {
  std::array<float, channels> mixed;
  float decay;
  float strength;
};
static_assert(sizeof(Input) * max_tree_rows <= delta_log_bytes);

// A row after the convolution.
struct alignas(64) Update {
  std::array<float, channels> values;
  float decay;
  float strength;
  float overlap;  // Of q and k.

  const float* query() const { return values.data(); }
  const float* key() const { return values.data() + size; }
  const float* value() const { return key() + size; }
};

using Window = std::array<const float*, convolution_taps>;

// One step of the delta rule on one slice. It writes the slice's part of the output to `output`, and the new state
// to `after`, which may be `before`; either may be null. Every path through this file takes its bits from here.
HWY_NOINLINE void apply(const Update& update, int slice, const float* before, float* after, float* output) {
  Floats by_key[slice_vectors];
  Floats by_query[slice_vectors];
  PERGOLA_UNROLL
  for (int vector = 0; vector < slice_vectors; ++vector) by_key[vector] = by_query[vector] = splat(0);
  for (int index = 0; index < size; ++index) {
    PERGOLA_UNROLL
    for (int vector = 0; vector < slice_vectors; ++vector) {
      const Floats entry = load(before + index * slice_width + vector * lanes);
      by_key[vector] = hn::MulAdd(entry, splat(update.key()[index]), by_key[vector]);
      by_query[vector] = hn::MulAdd(entry, splat(update.query()[index]), by_query[vector]);
    }
  }
  const Floats decay = splat(update.decay);
  Floats change[slice_vectors];
  PERGOLA_UNROLL
  for (int vector = 0; vector < slice_vectors; ++vector) {
    const int column = slice * slice_width + vector * lanes;
    change[vector] = hn::NegMulAdd(decay, by_key[vector], load(update.value() + column)) * splat(update.strength);
    if (output != nullptr)
      store(hn::MulAdd(change[vector], splat(update.overlap), decay * by_query[vector]), output + column);
  }
  if (after == nullptr) return;
  for (int index = 0; index < size; ++index) {
    const Floats key = splat(update.key()[index]);
    PERGOLA_UNROLL
    for (int vector = 0; vector < slice_vectors; ++vector) {
      const int place = index * slice_width + vector * lanes;
      store(hn::MulAdd(key, change[vector], decay * load(before + place)), after + place);
    }
  }
}

class Head {
 public:
  Head(const DeltaCall& call, const Run& run, int head)
      : call_(call),
        run_(run),
        head_(head),
        state_(*reinterpret_cast<State*>(call.layer.states.at(run.slot) + head * delta_state_bytes)) {
    const DeltaConfig& config = call.layer.config;
    const int key_head = config.key_head(head);
    first_channels_ = {key_head * size, (config.key_head_count + key_head) * size,
                       (2 * config.key_head_count + head) * size};
    for (int channel = 0; channel < channels; channel += lanes) {
      Floats taps[convolution_taps];
      const float* source =
          call.layer.convolution + (first_channels_[channel / size] + channel % size) * convolution_taps;
      hn::LoadInterleaved4(floats, source, taps[0], taps[1], taps[2], taps[3]);
      PERGOLA_UNROLL
      for (int tap = 0; tap < convolution_taps; ++tap) store(taps[tap], &taps_[tap][channel]);
    }
  }

  void prefill() {
    std::array<Input, max_tree_rows> inputs;
    for (int first = 0; first < run_.row_count; first += max_tree_rows) {
      const int count = std::min(max_tree_rows, run_.row_count - first);
      for (int index = 0; index < count; ++index) read(first + index, inputs[index]);
      convolve_chain(count, [&](int index) -> const Input& { return inputs[index]; });
      for (int slice = 0; slice < slice_count; ++slice) {
        float* state = state_.slices[slice].data();
        for (int index = 0; index < count; ++index) apply(updates_[index], slice, state, state, output(first + index));
      }
      for (int index = 0; index < count; ++index) finish(first + index);
    }
  }

  void commit() {
    const int count = static_cast<int>(run_.accepted.size());
    if (count == 0) return;
    convolve_chain(count, [&](int index) -> const Input& { return log()[run_.accepted[index]]; });
    for (int slice = 0; slice < slice_count; ++slice) {
      float* state = state_.slices[slice].data();
      for (int index = 0; index < count; ++index) {
        apply(updates_[index], slice, state, state, nullptr);
      }
    }
  }

  // Rows come depth first, so a row's last child may overwrite its state, and the others use the next copy.
  void explore(DeltaScratch& scratch) {
    std::array<int, max_tree_rows> last_child;
    last_child.fill(-1);
    for (int row = 0; row < run_.row_count; ++row) {
      read(row, log()[row]);
      Window window;
      for (int tap = history, source = row, older = history; tap >= 0; --tap) {
        window[tap] = source >= 0 ? log()[source].mixed.data() : state_.inputs[--older].data();
        if (source >= 0) source = parent(source);
      }
      convolve(window, log()[row], updates_[row]);
      if (parent(row) >= 0) last_child[parent(row)] = row;
    }
    std::array<int, max_tree_rows> copy_of;
    for (int slice = 0; slice < slice_count; ++slice) {
      for (int row = 0; row < run_.row_count; ++row) {
        const int above = parent(row);
        copy_of[row] = above < 0 ? 0 : copy_of[above] + (last_child[above] == row ? 0 : 1);
        const float* before = (above < 0 ? state_.slices[slice] : scratch.slices[copy_of[above]]).data();
        apply(updates_[row], slice, before, last_child[row] < 0 ? nullptr : scratch.slices[copy_of[row]].data(),
              output(row));
      }
    }
    for (int row = 0; row < run_.row_count; ++row) finish(row);
  }

 private:
  Input* log() const { return reinterpret_cast<Input*>(call_.layer.logs.at(run_.slot) + head_ * delta_log_bytes); }
  int parent(int row) const { return call_.step.rows[run_.first_row + row].parent; }
  float* output(int row) const { return call_.outputs[run_.first_row + row] + head_ * size; }

  void read(int place, Input& input) const {
    const int row = run_.first_row + place;
    for (int part = 0; part < 3; ++part)
      std::copy_n(call_.mixed[row] + first_channels_[part], size, &input.mixed[part * size]);
    const float time = call_.decays[row][head_] + call_.layer.time_bias[head_];
    const float softplus = std::max(time, 0.0F) + std::log1p(std::exp(-std::abs(time)));
    // The floor keeps denormals out of the state.
    input.decay = std::exp(std::max(call_.layer.decay[head_] * softplus, -40.0F));
    input.strength = 1 / (1 + std::exp(-call_.strengths[row][head_]));
  }

  HWY_NOINLINE void convolve(const Window& window, const Input& input, Update& update) const {
    float* values = update.values.data();
    for (int channel = 0; channel < channels; channel += lanes) {
      Floats sum = splat(0);
      PERGOLA_UNROLL
      for (int tap = 0; tap < convolution_taps; ++tap)
        sum = hn::MulAdd(load(&taps_[tap][channel]), load(window[tap] + channel), sum);
      store(silu(sum), values + channel);
    }
    constexpr float epsilon = 1e-6F;
    multiply_by(1 / std::sqrt((sum_of_squares(values, size) + epsilon) * size), values, size);
    multiply_by(1 / std::sqrt(sum_of_squares(values + size, size) + epsilon), values + size, size);
    Floats overlap = splat(0);
    for (int index = 0; index < size; index += lanes)
      overlap = hn::MulAdd(load(update.query() + index), load(update.key() + index), overlap);
    update.overlap = hn::ReduceSum(floats, overlap);
    update.decay = input.decay;
    update.strength = input.strength;
  }

  // Fills the first `count` updates, and moves the convolution's state past them.
  template <typename InputAt>
  void convolve_chain(int count, const InputAt& input_at) {
    Window window = {nullptr, state_.inputs[0].data(), state_.inputs[1].data(), state_.inputs[2].data()};
    for (int index = 0; index < count; ++index) {
      window = {window[1], window[2], window[3], input_at(index).mixed.data()};
      convolve(window, input_at(index), updates_[index]);
    }
    for (int tap = 0; tap < history; ++tap) std::copy_n(window[tap + 1], channels, state_.inputs[tap].data());
  }

  void finish(int row) const {
    float* values = output(row);
    const float* gates = call_.gates[run_.first_row + row] + head_ * size;
    rms_normalize(values, call_.layer.norm, size, call_.epsilon, values);
    for (int index = 0; index < size; index += lanes)
      store(load(values + index) * silu(load(gates + index)), values + index);
  }

  const DeltaCall& call_;
  const Run& run_;
  int head_;
  State& state_;
  std::array<int, 3> first_channels_;
  std::array<Update, max_tree_rows> updates_;
  std::array<std::array<float, channels>, convolution_taps> taps_;
};

void recur_head(const DeltaCall& call, const Run& run, int head, DeltaScratch& scratch) {
  Head work(call, run, head);
  if (call.step.kind == StepKind::prefill) return work.prefill();
  work.commit();
  if (call.step.kind == StepKind::decode) work.explore(scratch);
}

}  // namespace
}  // namespace pergola::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace pergola::cpu {

HWY_EXPORT(recur_head);

void recur_head(const DeltaCall& call, const Run& run, int head, DeltaScratch& scratch) {
  HWY_DYNAMIC_DISPATCH(recur_head)(call, run, head, scratch);
}

}  // namespace pergola::cpu
#endif

#include <algorithm>
#include <array>
#include <cstring>
#include <vector>

#include "backend/cpu/arena.h"
#include "backend/cpu/attention/attention.h"
#include "backend/cpu/delta.h"
#include "backend/cpu/entry.h"
#include "backend/cpu/mixture.h"
#include "backend/cpu/sampling/sampler.h"
#include "backend/cpu/vision/tower.h"
#include "backend/cpu/workspace.h"
#include "backend/watcher.h"
#include "core/error.h"
#include "formats/scalars.h"

namespace pergola::cpu {
namespace {

// Each holds a few copies of a row of logits.
constexpr int max_samplers = 8;

const PackedProjection& packed(const Projection& projection) {
  return static_cast<const PackedProjection&>(projection);
}

// A step with its own copy of all that it points to. The vectors keep their memory from one step to the next.
class StepCopy {
 public:
  const Step& step() const { return step_; }

  void assign(const Step& source) {
    runs_.assign(source.runs.begin(), source.runs.end());
    if (pages_.size() < runs_.size()) {
      pages_.resize(runs_.size());
      paths_.resize(runs_.size());
    }
    for (size_t index = 0; index < runs_.size(); ++index) {
      runs_[index].pages = copy(runs_[index].pages, pages_[index]);
      runs_[index].accepted = copy(runs_[index].accepted, paths_[index]);
    }
    step_ = {source.kind, runs_, copy(source.rows, rows_), copy(source.outputs, outputs_),
             copy(source.vocabulary_groups, groups_)};
  }

 private:
  template <typename Item>
  static std::span<const Item> copy(std::span<const Item> items, std::vector<Item>& storage) {
    storage.assign(items.begin(), items.end());
    return storage;
  }

  Step step_;
  std::vector<Run> runs_;
  std::vector<std::vector<int32_t>> pages_;
  std::vector<std::vector<uint8_t>> paths_;
  std::vector<Row> rows_;
  std::vector<int32_t> outputs_;
  std::vector<int32_t> groups_;
};

// Ops run at once, on the calling thread and the pool's. The operand stays in fp32 until its projection rounds it.
class CpuBackend : public Backend {
 public:
  CpuBackend(int thread_count, const Watcher& watcher) : pool_(thread_count), watcher_(watcher) {}

  void reserve(size_t bytes, const WorkspaceShape& shape) override {
    if (shape.config.hidden_size % row_multiple != 0) {
      fail("a hidden size of {} is not supported: it must be a multiple of {}", shape.config.hidden_size, row_multiple);
    }
    reserved_ = std::make_unique<Reserved>(bytes, shape, pool_);
    hidden_size_ = shape.config.hidden_size;
    vocabulary_size_ = shape.config.vocabulary_size;
    epsilon_ = shape.config.norm_epsilon;
  }

  std::byte* allocate(size_t bytes) override { return reserved_->arena.take(bytes); }
  size_t allocated_bytes() const override { return reserved_ ? reserved_->arena.used() : 0; }
  void rewind(size_t bytes) override { reserved_->arena.rewind(bytes); }
  std::byte* allocate_host(size_t bytes) override { return host_memory_.emplace_back(bytes).data(); }

  std::unique_ptr<Projection> load(std::span<const Matrix> matrices) override {
    return std::make_unique<PackedProjection>(matrices, allocate(footprint(matrices)), pool_);
  }

  std::unique_ptr<Experts> load(const ExpertMatrices& matrices) override {
    return std::make_unique<PackedExperts>(matrices, allocate(footprint(matrices)), pool_);
  }

  std::unique_ptr<TowerDevice> make_tower(const TowerWeights& weights, int max_tokens) override {
    return cpu::make_tower(pool_, space().tower, weights, max_tokens);
  }

  void upload(std::byte* destination, std::span<const std::byte> source) override {
    std::ranges::copy(source, destination);
  }
  void download(std::span<std::byte> destination, const std::byte* source) override {
    std::copy_n(source, destination.size(), destination.data());
  }
  void copy(std::byte* destination, const std::byte* source, size_t bytes) override {
    std::memmove(destination, source, bytes);
  }
  void clear(std::byte* destination, size_t bytes) override { std::memset(destination, 0, bytes); }
  void wait() override {}

  const Mark* mark() override { return nullptr; }
  void await(const Mark* mark) override {
    if (mark != nullptr) mark->wait();
  }
  const Mark* fetch(std::byte* destination, std::span<const std::byte> source) override {
    upload(destination, source);
    return nullptr;
  }
  bool reaches(const BackendOptions& other) override { return other.kind == DeviceKind::cpu && other.peer_access; }

  std::span<float> begin(const Step& source) override {
    const size_t row_limit = source.kind == StepKind::prefill ? space().row_count : max_decode_rows;
    if (source.rows.size() > row_limit || source.outputs.size() > max_decode_rows) {
      fail("a step of {} rows and {} outputs is larger than the workspace was made for", source.rows.size(),
           source.outputs.size());
    }
    copy_.assign(source);
    reserved_->attention.begin_step();
    return {space().embeddings.data, value_count()};
  }

  void run(int, const std::function<void()>& ops) override { ops(); }

  void embed() override {
    block_input_ = space().embeddings;
    each_row(hidden_size_,
             [&](size_t row) { std::copy_n(space().embeddings[row], hidden_size_, space().residual[row]); });
  }

  void normalize(const Projection* last, const float* weight, const Projection&) override {
    each_row(hidden_size_,
             [&](size_t row) { normalize_row(add(last, row), weight, hidden_size_, epsilon_, space().operand[row]); });
  }

  void project(const Projection& projection) override {
    const std::vector<PackedMatrix>& matrices = packed(projection).matrices;
    if (packed(projection).columns.back() > space().products.stride)
      fail("a projection is wider than the workspace was made for");
    products_.clear();
    for (size_t index = 0; index < matrices.size(); ++index) {
      products_.push_back({&matrices[index],
                           space().operand.data,
                           space().operand.stride,
                           row_count(),
                           nullptr,
                           products(projection, index),
                           {}});
    }
    reserved_->multiplier.multiply(products_);
  }

  void activate(const Projection& last, const Projection&) override {
    const int width = round_up(packed(last).matrices[0].outputs, row_multiple);
    each_row(width, [&](size_t row) {
      activate_row(products(last, 0)[row], products(last, 1)[row], width, space().operand[row]);
    });
    show_operand();
  }

  void attend(const Projection& last, const AttentionLayer& layer, const Projection* next) override {
    reserved_->attention.attend({step(), layer, epsilon_, products(last, 0), products(last, 1), products(last, 2),
                                 next != nullptr ? space().operand : Rows()});
    if (next != nullptr) show_operand();
  }

  void recur(const Projection& last, const DeltaLayer& layer, const Projection&) override {
    recur_heads({step(), layer, epsilon_, products(last, 0), products(last, 1), products(last, 2), products(last, 3),
                 space().operand});
    show_operand();
  }

  void mix_experts(const float*, const Experts& experts) override {
    reserved_->mixture.mix(static_cast<const PackedExperts&>(experts), row_count(), space().operand, space().products,
                           space().residual, watcher_);
  }

  void settle(const AttentionLayer& first, int layer_count) override {
    reserved_->attention.settle(step(), first, layer_count);
  }

  void settle(const DeltaLayer& layer) override { recur_heads({step(), layer, epsilon_, {}, {}, {}, {}, {}}); }

  void keep(const Projection* last, const float* weight, float* states) override {
    const Rows cells = {states, space().residual.stride};
    for (const Run& run : step().runs) {
      for_each_row(pool_, run.row_count, hidden_size_, [&](size_t place) {
        normalize_row(add(last, run.first_row + place), weight, hidden_size_, epsilon_,
                      cells[run.state_target + place]);
      });
    }
  }

  void join(const float* embedding_weight, const float* states, const float* state_weight, const Projection&) override {
    each_row(2 * hidden_size_, [&](size_t row) {
      const float* state = states + step().rows[row].state_source * space().residual.stride;
      normalize_row(space().embeddings[row], embedding_weight, hidden_size_, epsilon_, space().operand[row]);
      normalize_row(state, state_weight, hidden_size_, epsilon_, space().operand[row] + hidden_size_);
      std::fill_n(space().residual[row], hidden_size_, 0.0F);
    });
  }

  void score(const float* states, const Projection& head) override {
    const Product product = {
        packed(head).matrices.data(), states,         space().residual.stride, static_cast<int>(step().outputs.size()),
        step().outputs.data(),        space().logits, step().vocabulary_groups};
    reserved_->multiplier.multiply({&product, 1});
  }

  void emit(const Projection* last) override {
    each_row(hidden_size_, [&](size_t row) { std::copy_n(add(last, row), hidden_size_, space().emitted[row]); });
  }

  // A mixture has added to the residual already, and is told from the copy that `embed` and `gather` leave.
  void share(const Projection* last, uint16_t* part, uint16_t* host_part) override {
    each_row(hidden_size_, [&](size_t row) {
      const float* before = block_input_[row];
      float* residual = space().residual[row];
      uint16_t* halves = part + row * hidden_size_;
      for (int index = 0; index < hidden_size_; ++index) {
        const float added = last != nullptr ? space().products[row][index] : residual[index] - before[index];
        halves[index] = narrow_f16(added / part_unit);
      }
      std::copy_n(before, hidden_size_, residual);
      if (host_part != nullptr) std::copy_n(halves, hidden_size_, host_part + row * hidden_size_);
    });
  }

  void gather(std::span<const uint16_t* const> parts) override {
    block_input_ = space().emitted;
    each_row(hidden_size_, [&](size_t row) {
      float* residual = space().residual[row];
      for (const uint16_t* part : parts) {
        const uint16_t* halves = part + row * hidden_size_;
        for (int index = 0; index < hidden_size_; ++index) residual[index] += widen_f16(halves[index]) * part_unit;
      }
      std::copy_n(residual, hidden_size_, block_input_[row]);
    });
  }

  std::span<const Pick> sample(std::span<const Draw> draws) override {
    std::vector<Sampler>& samplers = reserved_->samplers;
    pool_.for_each(std::min(draws.size(), samplers.size()), [&](size_t sampler, int) {
      for (size_t output = sampler; output < draws.size(); output += samplers.size()) {
        picks_.at(output) = samplers[sampler].pick(space().logits[output], step().vocabulary_groups, draws[output]);
      }
    });
    return std::span(picks_).first(draws.size());
  }

  void read_logits(std::span<float> logits) override {
    for (size_t output = 0; output < step().outputs.size(); ++output) {
      std::copy_n(space().logits[output], vocabulary_size_, &logits[output * vocabulary_size_]);
    }
  }

  std::span<const float> emitted() override { return {space().emitted.data, value_count()}; }

 private:
  struct Reserved {
    Reserved(size_t bytes, const WorkspaceShape& shape, ThreadPool& pool)
        : arena(bytes),
          space(shape, arena.take(footprint(shape))),
          multiplier(pool, space.quantized_operand),
          attention(pool, space.row_count, space.attention_scratch),
          mixture(shape.config, space.row_count, pool, multiplier, space.mixture_scratch),
          delta_scratch(pool.thread_count()),
          samplers(shape.has_head ? std::min(pool.thread_count(), max_samplers) : 0, Sampler(shape.token_count)) {}

    Arena arena;
    Workspace space;
    Multiplier multiplier;
    Attention attention;
    Mixture mixture;
    std::vector<DeltaScratch> delta_scratch;  // By thread.
    std::vector<Sampler> samplers;
  };

  const Step& step() const { return copy_.step(); }
  const Workspace& space() const { return reserved_->space; }
  int row_count() const { return static_cast<int>(step().rows.size()); }
  size_t value_count() const { return step().rows.size() * hidden_size_; }
  Rows products(const Projection& projection, size_t matrix) const {
    return space().products.from(0, packed(projection).columns[matrix]);
  }

  template <typename Body>
  void each_row(int width, const Body& body) {
    for_each_row(pool_, step().rows.size(), width, body);
  }

  // Returns a row of the residual, with the product of `last` added.
  const float* add(const Projection* last, size_t row) const {
    if (last != nullptr) add_scaled(1, space().products[row], hidden_size_, space().residual[row]);
    return space().residual[row];
  }

  void show_operand() const {
    if (watcher_) watcher_(0, space().operand.data, space().operand.stride, row_count());
  }

  void recur_heads(const DeltaCall& call) {
    const size_t head_count = call.layer.config.value_head_count;
    pool_.for_each(step().runs.size() * head_count, [&](size_t index, int thread) {
      recur_head(call, step().runs[index / head_count], static_cast<int>(index % head_count),
                 reserved_->delta_scratch[thread]);
    });
  }

  ThreadPool pool_;
  const Watcher& watcher_;
  std::unique_ptr<Reserved> reserved_;
  int hidden_size_ = 0;
  int vocabulary_size_ = 0;
  float epsilon_ = 0;
  StepCopy copy_;
  Rows block_input_;
  std::vector<std::vector<std::byte>> host_memory_;
  std::vector<Product> products_;
  std::array<Pick, max_decode_rows> picks_;
};

}  // namespace

std::unique_ptr<Backend> make_backend(const BackendOptions& options) {
  static const Watcher nobody;
  return cpu::make_watched_backend(options, nobody);
}

std::unique_ptr<Backend> make_watched_backend(const BackendOptions& options, const Watcher& watcher) {
  return std::make_unique<CpuBackend>(options.thread_count, watcher);
}

}  // namespace pergola::cpu

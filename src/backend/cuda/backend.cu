#include <algorithm>
#include <optional>

#include "backend/cuda/attention/attention.cuh"
#include "backend/cuda/delta/delta.cuh"
#include "backend/cuda/entry.h"
#include "backend/cuda/expert_cache/cache.cuh"
#include "backend/cuda/experts/experts.cuh"
#include "backend/cuda/link.cuh"
#include "backend/cuda/matrix/loader.cuh"
#include "backend/cuda/parts.cuh"
#include "backend/cuda/recordings.cuh"
#include "backend/cuda/sampling/sampler.cuh"
#include "backend/cuda/step_feed.cuh"
#include "backend/cuda/vision/tower.cuh"
#include "backend/cuda/watch.cuh"
#include "core/error.h"

namespace pergola::cuda {
namespace {

class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(const BackendOptions& options)
      : options_(options), card_(options), copier_(card_), mark_(card_), fetched_(card_) {}

  void watch(const Watcher& watcher) { watch_.emplace(card_, copier_, watcher); }

  void reserve(size_t bytes, const WorkspaceShape& shape) override {
    if (shape.config.hidden_size > max_hidden_groups * group_size || shape.config.hidden_size % 4 != 0) {
      fail("the CUDA back end cannot run a hidden size of {}", shape.config.hidden_size);
    }
    if (const AttentionConfig& attention = shape.config.attention;
        attention.gated && attention.head_size < group_size) {
      fail("the CUDA back end cannot run gated attention heads of size {}, only of 128 or 256; use --devices cpu",
           attention.head_size);
    }
    shape_ = shape;
    card_.reserve(bytes);
    workspace_ = workspace_sizes(shape).map<std::span<std::byte>>([&](size_t size) { return card_.allocate(size); });
    expert_cache_ = allocate_expert_cache(card_, shape);
    loader_.emplace(card_, copier_, workspace_);
    projector_.emplace(workspace_, options_.eight_bit_prefill);
    feed_.emplace(card_, shape, workspace_, !watch_);
    if (shape.has_head) sampler_.emplace(shape);
  }

  std::byte* allocate(size_t bytes) override { return card_.allocate(bytes).data(); }
  size_t allocated_bytes() const override { return card_.allocated_bytes(); }
  void rewind(size_t bytes) override { card_.rewind(bytes); }

  std::byte* allocate_host(size_t bytes) override {
    card_.select();
    return host_memory_.emplace_back(try_to_pin(bytes)).get();
  }

  std::unique_ptr<Projection> load(std::span<const Matrix> matrices) override {
    auto projection = std::make_unique<CudaProjection>();
    for (const Matrix& matrix : matrices) projection->matrices.push_back(loader_->load_with_peaks(matrix));
    projector_->count_weights(*projection);
    return projection;
  }

  std::unique_ptr<Experts> load(const ExpertMatrices& matrices) override {
    auto experts = std::make_unique<CudaExperts>();
    experts->routing.matrices = {loader_->load({&matrices.router, 1}), loader_->load({&matrices.shared_gate, 1})};
    experts->routing.routes = true;
    if (matrices.cached) experts->cached = std::make_unique<CachedExperts>(card_, *loader_, expert_cache_, matrices);
    const auto routed_and_shared = [&](int stack, std::span<const Matrix> list) {
      return std::array{matrices.cached ? experts->cached->stacks()[stack] : loader_->load(list.first(list.size() - 1)),
                        loader_->load(list.last(1))};
    };
    experts->gates = routed_and_shared(0, matrices.gates);
    experts->ups = routed_and_shared(1, matrices.ups);
    experts->downs = routed_and_shared(2, matrices.downs);
    return experts;
  }

  std::unique_ptr<TowerDevice> make_tower(const TowerWeights& weights, int max_tokens) override {
    const std::span loan(workspace_.plain_operand.data(), workspace_.scratch.data() + workspace_.scratch.size());
    return cuda::make_tower(card_, copier_, loan, weights, max_tokens);
  }

  void upload(std::byte* destination, std::span<const std::byte> source) override {
    copier_.upload(card_.own(destination), source);
  }

  void download(std::span<std::byte> destination, const std::byte* source) override {
    copier_.download(destination, card_.own(source));
  }

  void copy(std::byte* destination, const std::byte* source, size_t bytes) override {
    copy_on(queue().stream, card_.own(destination), card_.own(source), bytes);
  }

  void clear(std::byte* destination, size_t bytes) override {
    check(cudaMemsetAsync(card_.own(destination), 0, bytes, queue().stream), "clearing memory");
  }

  void wait() override {
    card_.wait();
    if (courier_) fetched_.wait();
  }

  const Mark* mark() override { return mark_.set(queue().stream); }

  void await(const Mark* mark) override {
    if (mark != nullptr) static_cast<const CudaMark*>(mark)->hold_back(queue().stream);
    queue().fenced = true;
  }

  const Mark* fetch(std::byte* destination, std::span<const std::byte> source) override {
    fetched_.set(queue().stream);
    if (!courier_) courier_ = make_stream();
    fetched_.hold_back(courier_.get());
    copy_on(courier_.get(), card_.own(destination), source.data(), source.size());
    return fetched_.set(courier_.get());
  }

  bool reaches(const BackendOptions& other) override {
    return other.kind == DeviceKind::cuda && other.peer_access && open_peer_access(options_, other);
  }

  std::span<float> begin(const Step& step) override { return feed_->describe(step); }

  void run(int program, const std::function<void()>& ops) override {
    feed_->send();
    const auto queue_ops = [&] {
      flow_ = {};
      ops();
      return flow_.logits;
    };
    const Recordings::Key key = {program,
                                 static_cast<int>(step().kind),
                                 step().run_count,
                                 row_count(),
                                 static_cast<int>(feed_->outputs().size()),
                                 static_cast<int>(feed_->vocabulary_groups().size())};
    const bool recorded = step().kind != StepKind::prefill && program >= 0;
    logits_ = recorded ? recordings_.replay(queue(), key, queue_ops) : queue_ops();
  }

  // The feed has put the embeddings in the residual.
  void embed() override {}

  void normalize(const Projection* last, const float* weight, const Projection& next) override {
    add(last, weight, operands(next));
    flow_.divisor_pending = !wide();
  }

  void project(const Projection& projection) override {
    if (watch_ && flow_.plain_operand) watch_->show_mixed(*flow_.plain_operand, row_count());
    if (flow_.plain_operand) prepare_plain(queue(), row_count(), *flow_.plain_operand, operands(projection));
    flow_.plain_operand.reset();
    flow_.products = projector_->multiply(queue(), own(projection), row_count(), wide());
    if (!std::exchange(flow_.divisor_pending, false)) return;
    for (ProductView& product : flow_.products) {
      product.square_sums = norm(nullptr).square_sums;
      product.input_count = shape_.config.hidden_size;
      product.epsilon = shape_.config.norm_epsilon;
    }
  }

  void activate(const Projection&, const Projection& next) override {
    if (watch_) watch_->show_activated(flow_.products[0], flow_.products[1], row_count());
    prepare_activation(queue(), row_count(), flow_.products[0], flow_.products[1], operands(next));
  }

  void attend(const Projection&, const AttentionLayer& layer, const Projection* next) override {
    const Products& products = flow_.products;
    cuda::attend(queue(),
                 {step(), own(layer), shape_.config.norm_epsilon, shape_.context, products[0], products[1], products[2],
                  next != nullptr ? mixer_output(*next) : OperandView{}, workspace_.scratch.data()});
  }

  void recur(const Projection&, const DeltaLayer& layer, const Projection& next) override {
    const Products& products = flow_.products;
    cuda::recur(queue(), {step(), own(layer), shape_.config.norm_epsilon, products[0], products[1], products[2],
                          products[3], mixer_output(next), workspace_.scratch.data()});
  }

  void mix_experts(const float* weight, const Experts& experts) override {
    const ExpertsCall call = {workspace_,   *projector_, shape_.config.experts,
                              own(experts), row_count(), {flow_.products[0], flow_.products[1]},
                              norm(weight)};
    const auto show = [this](const Mixture& gates, const Mixture& ups) {
      if (watch_) watch_->show_experts(gates, ups, shape_.config.experts.count, row_count());
    };
    flow_.mixture = wide() ? run_sorted_experts(queue(), call, show) : run_experts(queue(), call);
  }

  void settle(const AttentionLayer& first, int layer_count) override {
    settle_pages(queue(), step(), own(first), layer_count);
    queue().fenced = true;
  }

  void settle(const DeltaLayer& layer) override { settle_states(queue(), step(), own(layer)); }

  void keep(const Projection* last, const float* weight, float* states) override {
    add(last, nullptr, {});
    store_states(queue(), step(), norm(weight), card_.own(states));
  }

  void join(const float* embedding_weight, const float* states, const float* state_weight,
            const Projection& next) override {
    const JoinedInput input = {
        feed_->embeddings(), card_.own(embedding_weight), card_.own(states),         card_.own(state_weight),
        step().rows,         shape_.config.hidden_size,   shape_.config.norm_epsilon};
    prepare_join(queue(), row_count(), input, operands(next));
    flow_.residual_is_zero = true;
  }

  void score(const float* states, const Projection& head) override {
    const int count = static_cast<int>(feed_->outputs().size());
    if (count == 0) return;
    prepare_cells(queue(), count, card_.own(states), feed_->outputs().data(), shape_.config.hidden_size,
                  projector_->operands(own(head), count, false));
    flow_.logits = projector_->multiply(queue(), own(head), count, false, feed_->vocabulary_groups())[0];
  }

  void emit(const Projection* last) override { add(last, nullptr, {}); }

  void share(const Projection* last, uint16_t* part, uint16_t* host_part) override {
    store_part(queue(), row_count(), last != nullptr ? flow_.products[0] : combine_mixture(), card_.own(part),
               host_part);
  }

  void gather(std::span<const uint16_t* const> parts) override {
    add_parts(queue(), row_count() * shape_.config.hidden_size, parts, norm(nullptr).residual);
  }

  std::span<const Pick> sample(std::span<const Draw> draws) override {
    const std::span<const int32_t> groups = feed_->vocabulary_groups();
    const SampleCall call = {logits_, groups.empty() ? nullptr : groups.data(), logits_.stride / group_size,
                             workspace_.scratch.data()};
    const std::span<const Pick> picks =
        draws.empty() ? std::span<const Pick>() : sampler_->sample(queue(), call, draws);
    card_.wait();
    return picks;
  }

  void read_logits(std::span<float> logits) override {
    if (watch_) {
      store_product(card_.select(), logits_, 0, static_cast<int>(feed_->outputs().size()), logits.data());
      return card_.wait();
    }
    const size_t width = logits_.output_count;
    const size_t piece_rows = transfer_bytes / (width * sizeof(float));
    for (size_t first = 0; first < feed_->outputs().size(); first += piece_rows) {
      const size_t count = std::min(piece_rows, feed_->outputs().size() - first);
      store_product(queue(), logits_, static_cast<int>(first), static_cast<int>(count),
                    reinterpret_cast<float*>(workspace_.scratch.data()));
      download(std::as_writable_bytes(logits.subspan(first * width, count * width)), workspace_.scratch.data());
    }
    card_.wait();
  }

  std::span<const float> emitted() override {
    const std::span<float> rows = feed_->host_rows();
    if (!watch_) copy_on(queue().stream, rows.data(), workspace_.residual.data(), rows.size_bytes());
    card_.wait();
    return rows;
  }

 private:
  // What the ops queued so far in a run have left for the next ones.
  struct Flow {
    Products products;
    ProductView logits;
    std::optional<Mixture> mixture;
    std::optional<OperandView> plain_operand;
    int norm_count = 0;  // Norms take turns with two sets of square sums, since one may finish a product of the last.
    bool divisor_pending = false;
    bool residual_is_zero = false;
  };

  static void copy_on(cudaStream_t stream, void* destination, const void* source, size_t bytes) {
    check(cudaMemcpyAsync(destination, source, bytes, cudaMemcpyDefault, stream), "copying memory");
  }

  // In tensor parallelism the ops of several cards take turns on one thread, so each selects its own.
  const Queue& queue() const { return card_.select(); }

  // Kernels get their pointers from the workspace, or through these and Card::own.
  const CudaProjection& own(const Projection& projection) const {
    const auto& result = static_cast<const CudaProjection&>(projection);
    for (const DeviceMatrix& matrix : result.matrices) card_.own(matrix.weights);
    return result;
  }

  const CudaExperts& own(const Experts& experts) const {
    own(experts.router());
    return static_cast<const CudaExperts&>(experts);
  }

  const AttentionLayer& own(const AttentionLayer& layer) const {
    for (const float* weight : {layer.query_norm, layer.key_norm, layer.rotary_frequencies}) card_.own(weight);
    card_.own(layer.pages.base);
    return layer;
  }

  const DeltaLayer& own(const DeltaLayer& layer) const {
    for (const float* weight : {layer.convolution, layer.decay, layer.time_bias, layer.norm}) card_.own(weight);
    for (const Strided& records : {layer.states, layer.logs}) card_.own(records.base);
    return layer;
  }

  const StepView& step() const { return feed_->view(); }
  int row_count() const { return step().row_count; }
  bool wide() const { return watch_ ? step().kind == StepKind::prefill : is_wide(step().kind, row_count()); }
  Operands operands(const Projection& projection) const {
    return projector_->operands(own(projection), row_count(), wide());
  }

  Norm norm(const float* weight) const {
    return {reinterpret_cast<float*>(workspace_.residual.data()),
            reinterpret_cast<float*>(workspace_.square_sums.data() +
                                     flow_.norm_count % 2 * workspace_.square_sums.size() / 2),
            card_.own(weight),
            shape_.config.hidden_size,
            shape_.config.norm_epsilon,
            flow_.residual_is_zero};
  }

  // Adds what is due to the residual, and starts its norm.
  void add(const Projection* last, const float* weight, const Operands& targets) {
    ++flow_.norm_count;
    if (flow_.mixture) {
      prepare_norm(queue(), row_count(), *flow_.mixture, norm(weight), targets);
    } else {
      prepare_norm(queue(), row_count(), last != nullptr ? flow_.products[0] : ProductView{}, norm(weight), targets);
    }
    flow_.mixture.reset();
    flow_.residual_is_zero = false;
  }

  // Adds the experts' outputs up by themselves, in the place of their operands.
  ProductView combine_mixture() {
    const int width = shape_.config.hidden_size;
    if (workspace_.operands.size() < sizeof(float) * row_count() * round_up(width, group_size))
      fail("the workspace is too small for a mixture's sum");
    ++flow_.norm_count;
    Norm sum = norm(nullptr);
    sum.residual = reinterpret_cast<float*>(workspace_.operands.data());
    sum.restart = true;
    prepare_norm(queue(), row_count(), flow_.mixture.value(), sum, {});
    flow_.mixture.reset();
    return {.sums = sum.residual, .stride = width, .output_count = width};
  }

  // A mixer sees a head at a time, so it cannot give a row the single scale that the wide kernel needs.
  OperandView mixer_output(const Projection& next) {
    const OperandView view = operands(next).views[0];
    if (!wide()) return view;
    return flow_.plain_operand.emplace(OperandView{
        .values = workspace_.plain_operand.data(), .group_count = view.group_count, .form = OperandForm::plain});
  }

  BackendOptions options_;
  Card card_;
  HostCopier copier_;
  CudaMark mark_, fetched_;
  Stream courier_;  // For `fetch`.
  std::vector<Pinned<std::byte>> host_memory_;
  WorkspaceShape shape_;
  Workspace workspace_;
  CacheView expert_cache_;
  std::optional<MatrixLoader> loader_;
  std::optional<Projector> projector_;
  std::optional<StepFeed> feed_;
  std::optional<Sampler> sampler_;
  std::optional<Watch> watch_;
  Recordings recordings_;
  Flow flow_;
  ProductView logits_;
};

}  // namespace

std::unique_ptr<Backend> make_backend(const BackendOptions& options) { return std::make_unique<CudaBackend>(options); }

std::unique_ptr<Backend> make_watched_backend(const BackendOptions& options, const Watcher& watcher) {
  auto backend = std::make_unique<CudaBackend>(options);
  backend->watch(watcher);
  return backend;
}

}  // namespace pergola::cuda

// The tower takes none of the card's memory for itself. Its weights wait in pinned host memory, and a second stream
// brings each part in while the one before it runs.
#include <algorithm>
#include <optional>
#include <utility>

#include "backend/cuda/matrix/loader.cuh"
#include "backend/cuda/matrix/wide.cuh"
#include "backend/cuda/vision/kernels.cuh"
#include "backend/cuda/vision/tower.cuh"
#include "core/error.h"

namespace pergola::cuda {
namespace {

struct Linear {
  DeviceMatrix matrix;
  const float* bias = nullptr;
};

// A part's weights when their bytes start at `base`.
struct PlacedPart {
  const std::byte* base = nullptr;
  std::vector<Linear> matrices;  // The inputs, then the output.
  const float* norm_weight = nullptr;
  const float* norm_bias = nullptr;
  const float* positions = nullptr;

  void move_to(const std::byte* place) {
    const auto move = [&]<typename Value>(const Value*& pointer) {
      if (pointer == nullptr) return;
      pointer = reinterpret_cast<const Value*>(place + (reinterpret_cast<const std::byte*>(pointer) - base));
    };
    for (auto& [matrix, bias] : matrices) {
      move(matrix.weights), move(matrix.input_scales), move(matrix.output_scales), move(matrix.grid), move(bias);
    }
    move(norm_weight), move(norm_bias), move(positions);
    base = place;
  }
};

class CudaTower final : public TowerDevice {
 public:
  CudaTower(Card& card, HostCopier& copier, std::span<std::byte> loan, const TowerWeights& weights, int max_tokens)
      : card_(card), copier_(copier), loan_(loan), weights_(weights), max_tokens_(max_tokens) {
    if (loan.size() < tower_bytes(weights, max_tokens)) fail("the workspace is too small for the vision tower");
    card.select();
    courier_ = make_stream();
    event_ = make_event();
  }

  void load(size_t index) override {
    const TowerPart& part = weights_.parts[index];
    const std::span<std::byte> space = loan_.subspan(transfer_bytes, part_bytes(part));
    const Queue& queue = card_.select();
    if (!parking_) {
      const TowerConfig& config = weights_.config;
      parking_ = pin(sizeof(float) * max_tokens_ * std::max(cell_patches * config.width, config.output_size));
    }
    Pinned<std::byte> home = pin(space.size());
    check(cudaMemsetAsync(space.data(), 0, space.size(), queue.stream), "clearing memory");
    queue.fenced = true;

    const Card::Detour detour(card_, space);
    PlacedPart placed = {space.data()};
    for (const Matrix& matrix : part.inputs) placed.matrices.push_back(load_linear(matrix));
    placed.matrices.push_back(load_linear(part.output));
    placed.norm_weight = load_vector(part.norm_weight);
    placed.norm_bias = load_vector(part.norm_bias);
    if (part.kind == TowerPart::Kind::embedding) placed.positions = load_vector(decode_matrix(part.positions));
    copy(home.get(), space.data(), space.size(), queue.stream);
    card_.wait();
    homes_.push_back(std::move(home));
    placed_.push_back(std::move(placed));
  }

  void begin(const Image& image) override {
    drop_prefetch();
    range_ = {.grid = PatchGrid::of(image.size), .width = weights_.config.width, .residual = at<float>(0)};
    layout_.emplace(weights_, range_.grid.count());
    copier_.upload(at(layout_->heads(0)), std::as_bytes(std::span(image.pixels)));
    residual_ = Residual::on_card;
  }

  int enter(size_t index) override {
    const Queue& queue = card_.select();
    if (std::exchange(residual_, Residual::on_card) == Residual::parked) {
      copy(at(0), parking_.get(), layout_->residual_bytes, queue.stream);
    }
    index_ = index;
    const auto place = [&](size_t which) { return at(layout_->slot(is_merger(which) ? 0 : which % 2)); };
    const auto bring = [&](size_t which, cudaStream_t stream) {
      copy(place(which), homes_[which].get(), part_bytes(weights_.parts[which]), stream);
    };
    const bool has_come = prefetched_ == index;
    drop_prefetch();
    if (!has_come) bring(index, queue.stream);
    placed_[index].move_to(place(index));
    if (!is_merger(index) && !is_merger(index + 1)) {
      order(queue.stream, courier_.get());
      bring(index + 1, courier_.get());
      prefetched_ = index + 1;
    }
    queue.fenced = true;
    // Once the merger is reached no step comes before the picture's end, and after it nothing needs to be kept.
    if (is_merger(index)) residual_ = Residual::unwanted;

    const size_t rows =
        (loan_.size() - layout_->chunk(part())) / (operand_row_bytes(part()) + product_row_bytes(part()));
    return static_cast<int>(std::min<size_t>(rows, 65536)) / wide_tile * wide_tile * part().row_patches();
  }

  void select(int first, int count) override {
    range_.first = first;
    range_.count = count;
  }

  void embed() override {
    embed_patches(queue(), range_, at<uint8_t>(layout_->heads(0)), placed().positions, output_operand());
  }

  void project_inputs() override {
    const std::span<const Linear> inputs = std::span(placed().matrices).first(part().inputs.size());
    const bool shares_operand =
        std::ranges::none_of(inputs, [](const Linear& linear) { return linear.matrix.shape.rotated(); });
    TowerOperands operands = {.count = shares_operand ? 1 : static_cast<int>(inputs.size())};
    for (size_t i = 0; i < inputs.size(); ++i) operands.views[i] = operand(inputs[i], shares_operand ? 0 : i);
    normalize_patches(queue(), range_,
                      {placed().norm_weight, placed().norm_bias, weights_.config.epsilon, part().row_patches()},
                      operands);
    for (size_t i = 0; i < inputs.size(); ++i) products_[i] = multiply(inputs[i], operands.views[i], i);
  }

  void keep_heads() override { store_heads(queue(), range_, products_, heads()); }

  void attend() override {
    attend_patches(queue(), range_, heads());
    gather_heads(queue(), range_, heads(), output_operand());
  }

  void activate() override { activate_rows(queue(), row_count(), products_[0], is_merger(index_), output_operand()); }

  void add_output() override {
    store_rows(queue(), row_count(), output(), true,
               range_.residual + static_cast<size_t>(range_.first) * range_.width);
  }

  void emit_output(std::span<float> rows) override {
    auto* host_rows = reinterpret_cast<float*>(parking_.get());
    store_rows(queue(), row_count(), output(), false, host_rows);
    card_.wait();
    std::copy_n(host_rows, rows.size(), rows.data());
  }

  void wait() override { card_.wait(); }

  void make_way() override {
    if (residual_ != Residual::on_card) return;
    drop_prefetch();
    copy(parking_.get(), at(0), layout_->residual_bytes, queue().stream);
    queue().fenced = true;
    residual_ = Residual::parked;
  }

  bool pauses_within_parts() const override { return false; }

 private:
  enum class Residual : uint8_t { unwanted, on_card, parked };

  static Pinned<std::byte> pin(size_t bytes) {
    Pinned<std::byte> memory = try_to_pin(bytes);
    if (!memory) fail("there is not enough host memory for the vision tower");
    return memory;
  }

  static void copy(void* destination, const void* source, size_t bytes, cudaStream_t stream) {
    check(cudaMemcpyAsync(destination, source, bytes, cudaMemcpyDefault, stream), "moving the vision tower");
  }

  const float* load_vector(std::span<const float> values) {
    if (values.empty()) return nullptr;
    std::byte* place = card_.allocate(sizeof(float) * round_up<size_t>(values.size(), group_size)).data();
    copier_.upload(place, std::as_bytes(values));
    return reinterpret_cast<const float*>(place);
  }

  Linear load_linear(const Matrix& matrix) {
    Workspace workspace;
    workspace.grids = card_.allocate(grid_bytes(matrix.type));
    workspace.scratch = loan_.first(transfer_bytes);
    return {MatrixLoader(card_, copier_, workspace).load({&matrix, 1}), load_vector(matrix.bias)};
  }

  // What `later` is given from now on waits for all that `earlier` has been given.
  void order(cudaStream_t earlier, cudaStream_t later) const {
    check(cudaEventRecord(event_.get(), earlier), "recording an event");
    check(cudaStreamWaitEvent(later, event_.get()), "ordering streams");
  }

  void drop_prefetch() {
    if (std::exchange(prefetched_, std::nullopt)) order(courier_.get(), queue().stream);
  }

  template <typename Value = std::byte>
  Value* at(size_t offset) const {
    return reinterpret_cast<Value*>(loan_.data() + offset);
  }

  const Queue& queue() const { return card_.select(); }
  bool is_merger(size_t index) const { return weights_.parts[index].kind == TowerPart::Kind::merger; }
  const TowerPart& part() const { return weights_.parts[index_]; }
  const PlacedPart& placed() const { return placed_[index_]; }
  int row_count() const { return range_.count / part().row_patches(); }
  size_t row_capacity() const { return round_up(row_count(), wide_tile); }

  TowerHeads heads() const {
    return {at<__half>(layout_->heads(0)), at<__half>(layout_->heads(1)), at<__half>(layout_->heads(2)),
            layout_->padded_patches,       weights_.config.head_count,    weights_.config.head_size()};
  }

  OperandView operand(const Linear& linear, size_t index) const {
    const int group_count = linear.matrix.shape.group_count();
    return {.values = at(layout_->chunk(part()) + index * row_capacity() * group_count * group_size * sizeof(__half)),
            .input_scales = linear.matrix.input_scales,
            .row_capacity = static_cast<int>(row_capacity()),
            .group_count = group_count};
  }

  BiasedProduct multiply(const Linear& linear, const OperandView& input, size_t index) const {
    const size_t row_offset = operand_row_bytes(part()) + index * linear.matrix.shape.padded_outputs() * sizeof(__half);
    return {multiply_wide(queue(), linear.matrix, input, row_count(), at(layout_->expanded(part())),
                          at(layout_->chunk(part()) + row_capacity() * row_offset)),
            linear.bias};
  }

  OperandView output_operand() const { return operand(placed().matrices.back(), 0); }
  BiasedProduct output() const { return multiply(placed().matrices.back(), output_operand(), 0); }

  Card& card_;
  HostCopier& copier_;
  std::span<std::byte> loan_;
  const TowerWeights& weights_;
  int max_tokens_;
  std::vector<Pinned<std::byte>> homes_;
  std::vector<PlacedPart> placed_;
  Pinned<std::byte> parking_;  // For the residual during a step, and for the result.
  Stream courier_;
  Event event_;

  std::optional<TowerLayout> layout_;
  Residual residual_ = Residual::unwanted;
  std::optional<size_t> prefetched_;
  size_t index_ = 0;
  PatchRange range_;
  BiasedProduct products_[3];
};

}  // namespace

std::unique_ptr<TowerDevice> make_tower(Card& card, HostCopier& copier, std::span<std::byte> loan,
                                        const TowerWeights& weights, int max_tokens) {
  return std::make_unique<CudaTower>(card, copier, loan, weights, max_tokens);
}

}  // namespace pergola::cuda

#pragma once

#include <functional>
#include <memory>
#include <utility>

#include "backend/tower_device.h"

namespace pergola::testing {

// A real back end that calls `on_wait`, which may throw or block, wherever the host waits for its device. It
// leaves out each copy within the device for which `loses_copy` says so.
class FaultyBackend final : public Backend {
 public:
  FaultyBackend(std::unique_ptr<Backend> real, std::function<void()> on_wait, std::function<bool()> loses_copy = {})
      : real_(std::move(real)), on_wait_(std::move(on_wait)), loses_copy_(std::move(loses_copy)) {}

  void wait() override { waiting().wait(); }
  std::span<const Pick> sample(std::span<const Draw> draws) override { return waiting().sample(draws); }
  void read_logits(std::span<float> logits) override { waiting().read_logits(logits); }
  std::span<const float> emitted() override { return waiting().emitted(); }

  void reserve(size_t bytes, const WorkspaceShape& shape) override { real_->reserve(bytes, shape); }
  std::byte* allocate(size_t bytes) override { return real_->allocate(bytes); }
  size_t allocated_bytes() const override { return real_->allocated_bytes(); }
  void rewind(size_t bytes) override { real_->rewind(bytes); }
  std::byte* allocate_host(size_t bytes) override { return real_->allocate_host(bytes); }
  std::unique_ptr<Projection> load(std::span<const Matrix> matrices) override { return real_->load(matrices); }
  std::unique_ptr<Experts> load(const ExpertMatrices& matrices) override { return real_->load(matrices); }
  std::unique_ptr<TowerDevice> make_tower(const TowerWeights& weights, int max_tokens) override {
    return real_->make_tower(weights, max_tokens);
  }
  void upload(std::byte* to, std::span<const std::byte> from) override { real_->upload(to, from); }
  void download(std::span<std::byte> to, const std::byte* from) override { real_->download(to, from); }
  void copy(std::byte* to, const std::byte* from, size_t bytes) override {
    if (!loses_copy_ || !loses_copy_()) real_->copy(to, from, bytes);
  }
  void clear(std::byte* memory, size_t bytes) override { real_->clear(memory, bytes); }
  const Mark* mark() override { return real_->mark(); }
  void await(const Mark* mark) override { real_->await(mark); }
  const Mark* fetch(std::byte* to, std::span<const std::byte> from) override { return real_->fetch(to, from); }
  bool reaches(const BackendOptions& other) override { return real_->reaches(other); }
  std::span<float> begin(const Step& step) override { return real_->begin(step); }
  void run(int program, const std::function<void()>& ops) override { real_->run(program, ops); }
  void embed() override { real_->embed(); }
  void normalize(const Projection* last, const float* weight, const Projection& next) override {
    real_->normalize(last, weight, next);
  }
  void project(const Projection& projection) override { real_->project(projection); }
  void activate(const Projection& last, const Projection& next) override { real_->activate(last, next); }
  void attend(const Projection& last, const AttentionLayer& layer, const Projection* next) override {
    real_->attend(last, layer, next);
  }
  void recur(const Projection& last, const DeltaLayer& layer, const Projection& next) override {
    real_->recur(last, layer, next);
  }
  void mix_experts(const float* weight, const Experts& experts) override { real_->mix_experts(weight, experts); }
  void settle(const AttentionLayer& first, int layer_count) override { real_->settle(first, layer_count); }
  void settle(const DeltaLayer& layer) override { real_->settle(layer); }
  void keep(const Projection* last, const float* weight, float* states) override { real_->keep(last, weight, states); }
  void join(const float* embedding_weight, const float* states, const float* state_weight,
            const Projection& next) override {
    real_->join(embedding_weight, states, state_weight, next);
  }
  void score(const float* states, const Projection& head) override { real_->score(states, head); }
  void emit(const Projection* last) override { real_->emit(last); }
  void share(const Projection* last, uint16_t* part, uint16_t* host_part) override {
    real_->share(last, part, host_part);
  }
  void gather(std::span<const uint16_t* const> parts) override { real_->gather(parts); }

 private:
  Backend& waiting() {
    on_wait_();
    return *real_;
  }

  std::unique_ptr<Backend> real_;
  std::function<void()> on_wait_;
  std::function<bool()> loses_copy_;
};

}  // namespace pergola::testing

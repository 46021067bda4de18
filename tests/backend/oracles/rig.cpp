#include "backend/oracles/rig.h"

#include <algorithm>

#include "backend/footprint.h"

namespace pergola::testing {

WorkspaceShape small_shape() {
  return {.config = {.vocabulary_size = 2048,
                     .hidden_size = 256,
                     .feed_forward_size = 512,
                     .max_context = 4096,
                     .norm_epsilon = 1e-6F,
                     .layers = {Mixer::delta, Mixer::attention},
                     .attention = {.head_count = 4,
                                   .kv_head_count = 2,
                                   .head_size = 256,
                                   .gated = true,
                                   .rotary = {.dimensions = 64, .base = 1e7}},
                     .delta = {.key_head_count = 2, .value_head_count = 4}},
          .token_count = 2013,
          .prefill_rows = 640,
          .slot_count = 8,
          .context = 4096};
}

PlainStep::PlainStep(StepKind kind, int row_count) {
  static constexpr std::array<int32_t, 64> pages = {};
  const int run_rows = kind == StepKind::decode ? max_tree_rows : row_count;
  for (int row = 0; row < row_count; ++row) {
    const int place = row % run_rows;
    rows.push_back({.parent = place - 1, .rotary_position = {place, place, place}, .state_source = row});
    if (place > 0) continue;
    const int count = std::min(run_rows, row_count - row);
    runs.push_back({.slot = row / run_rows,
                    .first_row = row,
                    .row_count = count,
                    .pages = std::span(pages).first(divide_up(count, page_tokens)),
                    .state_target = row});
  }
  step = {.kind = kind, .runs = runs, .rows = rows};
}

Rig::Rig(DeviceKind kind, const WorkspaceShape& shape, size_t extra_bytes)
    : shape_(shape), backend_(make_backend({.kind = kind, .thread_count = 2})) {
  backend_->reserve(footprint(kind, shape) + extra_bytes, shape);
  ones_ = upload(std::vector<float>(shape.config.hidden_size, 1));
}

float* Rig::upload(std::span<const float> values) {
  std::byte* memory = backend_->allocate(values.size_bytes());
  backend_->upload(memory, std::as_bytes(values));
  return reinterpret_cast<float*>(memory);
}

const Projection& Rig::load(std::initializer_list<Matrix> matrices) {
  return *projections_.emplace_back(backend_->load(std::span(matrices.begin(), matrices.size())));
}

std::vector<float> Rig::download(const float* source, size_t count) {
  std::vector<float> values(count);
  backend_->download(std::as_writable_bytes(std::span(values)), reinterpret_cast<const std::byte*>(source));
  backend_->wait();
  return values;
}

void Rig::run(const Step& step, std::span<const float> embeddings, const std::function<void()>& ops, int program) {
  std::ranges::copy(embeddings, backend_->begin(step).begin());
  backend_->run(program < 0 ? next_program_++ : program, ops);
}

std::vector<float> Rig::added_by(const Step& step, std::span<const float> embeddings, const std::function<void()>& ops,
                                 int program) {
  run(step, embeddings, ops, program);
  std::vector<float> added(embeddings.size());
  std::ranges::transform(backend_->emitted(), embeddings, added.begin(), std::minus());
  return added;
}

std::vector<float> Rig::sublayer(const Step& step, std::span<const float> embeddings, const Projection& first,
                                 const std::function<void()>& mixer, const Projection& last, int program) {
  const auto ops = [&] {
    backend_->embed();
    backend_->normalize(nullptr, ones_, first);
    backend_->project(first);
    mixer();
    backend_->project(last);
    backend_->emit(&last);
  };
  return added_by(step, embeddings, ops, program);
}

std::vector<double> Rig::expected_products(const Matrix& matrix, std::span<const float> embeddings) const {
  const std::vector<float> ones(shape_.config.hidden_size, 1);
  return multiplied(matrix, normalized(widen(embeddings), ones, shape_.config.norm_epsilon));
}

}  // namespace pergola::testing

#pragma once

#include <functional>
#include <initializer_list>
#include <memory>
#include <span>
#include <vector>

#include "backend/device.h"
#include "backend/oracles/values.h"

namespace pergola::testing {

// A small dense model with both mixers, for tests to change: 256 wide, with 4 / 2 gated attention heads of 256 and
// 2 / 4 DeltaNet heads. Every projection that a test loads must be one that its shape's model could have.
WorkspaceShape small_shape();

// One sequence of `row_count` rows in a chain, from position 0, with no pages: enough for ops that keep no state.
// A decode step is cut into runs of max_tree_rows. Row i has cell i as its source and its target.
class PlainStep {
 public:
  PlainStep(StepKind kind, int row_count);
  PlainStep(const PlainStep&) = delete;
  PlainStep& operator=(const PlainStep&) = delete;

  std::vector<Row> rows;
  std::vector<Run> runs;
  Step step;
};

// A back end with a workspace, and with `extra_bytes` for weights and state.
class Rig {
 public:
  Rig(DeviceKind kind, const WorkspaceShape& shape, size_t extra_bytes = size_t{256} << 20);

  Backend& backend() { return *backend_; }
  Backend* operator->() { return backend_.get(); }
  const WorkspaceShape& shape() const { return shape_; }

  // These live as long as the rig.
  float* upload(std::span<const float> values);
  const Projection& load(std::initializer_list<Matrix> matrices);

  std::vector<float> download(const float* source, size_t count);

  // Begins `step` with these embeddings and runs `ops`, as a program of their own unless a number is given.
  void run(const Step& step, std::span<const float> embeddings, const std::function<void()>& ops, int program = -1);

  // Runs `ops`, which end with `emit`, and returns what they added to the embeddings.
  std::vector<float> added_by(const Step& step, std::span<const float> embeddings, const std::function<void()>& ops,
                              int program = -1);

  // Runs one sublayer: embed, normalize with a weight of ones, project(first), `mixer` (which must leave the operand
  // of `last`), project(last), emit. Returns what the sublayer added to the residual.
  std::vector<float> sublayer(const Step& step, std::span<const float> embeddings, const Projection& first,
                              const std::function<void()>& mixer, const Projection& last, int program = -1);

  // What `sublayer` makes the products of one of `first`'s matrices, by the oracle.
  std::vector<double> expected_products(const Matrix& matrix, std::span<const float> embeddings) const;

 private:
  WorkspaceShape shape_;
  std::unique_ptr<Backend> backend_;
  std::vector<std::unique_ptr<Projection>> projections_;
  const float* ones_ = nullptr;
  int next_program_ = 1000;
};

}  // namespace pergola::testing

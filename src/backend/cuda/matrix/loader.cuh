#pragma once

#include <map>
#include <span>

#include "backend/cuda/card.cuh"
#include "backend/cuda/matrix/device_matrix.cuh"
#include "backend/cuda/workspace.h"

namespace pergola::cuda {

// Brings matrices to the card, where it repacks them.
class MatrixLoader {
 public:
  MatrixLoader(Card& card, HostCopier& copier, const Workspace& workspace)
      : card_(card), copier_(copier), scratch_(workspace.scratch.data()), free_grids_(workspace.grids) {}

  // One matrix, or a stack of them that have one shape and type.
  DeviceMatrix load(std::span<const Matrix> stack);
  // A matrix that a long prefill may expand to bytes.
  DeviceMatrix load_with_peaks(const Matrix& matrix);

 private:
  void load_weights(const Matrix& matrix, std::byte* destination);
  void fetch(const Matrix& matrix, size_t offset, size_t bytes);
  const std::byte* grid(TensorType type);

  Card& card_;
  HostCopier& copier_;
  std::byte* scratch_;
  std::span<std::byte> free_grids_;
  std::map<TensorType, const std::byte*> grids_;
};

}  // namespace pergola::cuda

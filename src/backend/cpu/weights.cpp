#include "backend/cpu/weights.h"

#include <array>

#include "backend/cpu/entry.h"
#include "backend/cpu/matrix/packing.h"

namespace pergola::cpu {
namespace {

std::vector<PackedMatrix> pack_all(std::span<const Matrix> sources, std::byte* memory, ThreadPool& pool) {
  std::vector<PackedMatrix> matrices;
  for (const Matrix& source : sources) {
    matrices.push_back(pack(source, memory, pool));
    memory += packed_bytes(source);
  }
  return matrices;
}

std::array<Matrix, 2> routing_of(const ExpertMatrices& experts) { return {experts.router, experts.shared_gate}; }

}  // namespace

size_t footprint(std::span<const Matrix> projection) {
  size_t bytes = 0;
  for (const Matrix& matrix : projection) bytes += packed_bytes(matrix);
  return round_up(bytes, allocation_alignment);
}

size_t footprint(const ExpertMatrices& experts) {
  return footprint(routing_of(experts)) + footprint(experts.gates) + footprint(experts.ups) + footprint(experts.downs);
}

PackedProjection::PackedProjection(std::span<const Matrix> sources, std::byte* memory, ThreadPool& pool)
    : matrices(pack_all(sources, memory, pool)), columns{0} {
  for (const PackedMatrix& matrix : matrices) columns.push_back(columns.back() + matrix.padded_outputs);
}

PackedExperts::PackedExperts(const ExpertMatrices& sources, std::byte* memory, ThreadPool& pool)
    : routing(routing_of(sources), memory, pool) {
  memory += footprint(routing_of(sources));
  gates = pack_all(sources.gates, memory, pool);
  memory += footprint(sources.gates);
  ups = pack_all(sources.ups, memory, pool);
  memory += footprint(sources.ups);
  downs = pack_all(sources.downs, memory, pool);
}

}  // namespace pergola::cpu

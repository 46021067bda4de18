#include "backend/cuda/expert_cache/layout.h"

#include "backend/cuda/workspace.h"

namespace pergola::cuda {

CacheLayout::CacheLayout(const WorkspaceShape& shape) {
  const auto [slot_count, slot_bytes] = shape.expert_cache;
  if (slot_count == 0) return;
  header = slot_count * slot_bytes;
  slots = header + sizeof(CacheHeader);
  chosen_slots = slots + slot_count * sizeof(CacheSlot);
  bytes =
      round_up(chosen_slots + sizeof(int32_t) * max_narrow_rows * shape.config.experts.chosen, allocation_alignment);
}

size_t scale_bytes(const PackedShape& shape, size_t count) {
  return count * (shape.input_scale_count() + shape.output_scale_count()) * sizeof(uint16_t);
}

CachingCost caching_cost(const ExpertMatrices& experts) {
  const size_t count = experts.gates.size() - 1;
  CachingCost cost;
  for (const std::vector<Matrix>* list : {&experts.gates, &experts.ups, &experts.downs}) {
    const PackedShape shape = packed_shape(list->front());
    cost.saved_bytes += stack_bytes(shape, count) - round_up(scale_bytes(shape, count), allocation_alignment);
    cost.expert_bytes += shape.weight_bytes();
  }
  cost.saved_bytes -= round_up(count * sizeof(int32_t), allocation_alignment);
  return cost;
}

}  // namespace pergola::cuda

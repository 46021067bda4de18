#pragma once

#include "backend/tower_device.h"
#include "core/thread_pool.h"

namespace pergola::cpu {

size_t tower_bytes(const TowerWeights& weights, int max_tokens);

// `memory` is the tower's own.
std::unique_ptr<TowerDevice> make_tower(ThreadPool& pool, std::span<std::byte> memory, const TowerWeights& weights,
                                        int max_tokens);

}  // namespace pergola::cpu

#pragma once

#include "backend/cuda/card.cuh"
#include "backend/tower_device.h"

namespace pergola::cuda {

// `loan` is memory in which steps keep nothing from one to the next.
std::unique_ptr<TowerDevice> make_tower(Card& card, HostCopier& copier, std::span<std::byte> loan,
                                        const TowerWeights& weights, int max_tokens);

}  // namespace pergola::cuda

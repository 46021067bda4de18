#pragma once

#include "backend/cuda/card.cuh"

// What lies between a card and the host, or another card.
namespace pergola::cuda {

// By the driver's word. A GPU is its own peer.
bool is_peer(int reader, int owner);

// Lets the kernels of one GPU read the memory of another, and says whether they then do. Some boards and drivers grant
// access and deliver wrong bytes.
bool open_peer_access(const BackendOptions& reader, const BackendOptions& owner);

}  // namespace pergola::cuda

#pragma once

#include <span>

#include "backend/cuda/product.cuh"
#include "backend/cuda/queue.cuh"

// The two kernels of a reduction in tensor parallelism. Neither waits for another device: an event between them does,
// which takes no multiprocessor from the kernels that it waits for, and which CUDA's scheduler knows of.
namespace pergola::cuda {

// Backend::share
void store_part(const Queue& queue, int row_count, const ProductView& product, uint16_t* part, uint16_t* host_part);

// Backend::gather, for so many values.
void add_parts(const Queue& queue, int value_count, std::span<const uint16_t* const> parts, float* residual);

}  // namespace pergola::cuda

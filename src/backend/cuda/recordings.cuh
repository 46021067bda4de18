#pragma once

#include <array>
#include <functional>
#include <map>

#include "backend/cuda/card.cuh"
#include "backend/cuda/product.cuh"

namespace pergola::cuda {

// The CUDA graphs of the decode steps seen lately.
class Recordings {
 public:
  using Key = std::array<int, 6>;

  // Queues what `ops` queues, from a recording if there is one. `ops` returns where it leaves the logits.
  ProductView replay(const Queue& queue, const Key& key, const std::function<ProductView()>& ops);

 private:
  struct Recording {
    Owned<cudaGraphExec_t, cudaGraphExecDestroy> graph;
    ProductView logits;
    uint64_t last_use = 0;
  };

  static Recording record(const Queue& queue, const std::function<ProductView()>& ops);

  std::map<Key, Recording> recordings_;
  uint64_t clock_ = 0;
};

}  // namespace pergola::cuda

#pragma once

#include <array>
#include <memory>
#include <optional>
#include <span>

#include "backend/cuda/host_memory.cuh"
#include "backend/cuda/queue.cuh"
#include "backend/device.h"
#include "core/thread_pool.h"

namespace pergola::cuda {

// Owns a CUDA handle.
template <typename Handle, cudaError_t (*destroy)(Handle)>
struct Destroy {
  void operator()(Handle handle) const { destroy(handle); }
};
template <typename Handle, cudaError_t (*destroy)(Handle)>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroy<Handle, destroy>>;

using Stream = Owned<cudaStream_t, cudaStreamDestroy>;
using Event = Owned<cudaEvent_t, cudaEventDestroy>;

// On the calling thread's GPU.
Stream make_stream();
Event make_event();

// Null if the system refuses, which is no fault of the card.
Pinned<std::byte> try_to_pin(size_t bytes);

// A queue on one GPU, its memory, and waits that have a deadline.
class Card {
 public:
  explicit Card(const BackendOptions& options);

  // Makes this the calling thread's GPU.
  const Queue& select() const;

  void reserve(size_t bytes);
  std::span<std::byte> allocate(size_t bytes);
  size_t allocated_bytes() const { return allocated_; }
  void rewind(size_t bytes);

  // Returns `pointer`, or throws if it is neither null nor in the reserve. Logical devices could read each other's
  // memory, which would hide a mistake that is a fault on two cards.
  template <typename Value>
  Value* own(Value* pointer) const {
    check_own(pointer);
    return pointer;
  }

  // While it lives, `allocate` hands out `space` and leaves the reserve alone.
  class Detour {
   public:
    Detour(Card& card, std::span<std::byte> space) : card_(card) { card.detour_ = space; }
    Detour(const Detour&) = delete;
    ~Detour() { card_.detour_.reset(); }

   private:
    Card& card_;
  };

  void wait() const;
  void wait(cudaEvent_t event) const;

 private:
  template <typename Query>
  void poll(const Query& query) const;
  void check_own(const void* pointer) const;

  BackendOptions options_;
  Queue queue_;
  Stream stream_;
  Owned<void*, cudaFree> memory_;
  size_t reserved_ = 0;
  size_t allocated_ = 0;
  std::optional<std::span<std::byte>> detour_;
};

class CudaMark final : public Mark {
 public:
  explicit CudaMark(const Card& card);

  // `stream` is one of the card's.
  const Mark* set(cudaStream_t stream);
  // `stream` may be any card's.
  void hold_back(cudaStream_t stream) const;
  void wait() const override { card_.wait(event_.get()); }

 private:
  const Card& card_;
  Event event_;
};

// Two pinned buffers that take turns, so that the host fills one while the card reads the other.
class Staging {
 public:
  Staging(const Card& card, size_t bytes);

  // The other buffer, once the card has done with it. Work that reads the last one must be queued by now.
  std::byte* next();

 private:
  const Card& card_;
  std::array<Pinned<std::byte>, 2> buffers_;
  std::array<Event, 2> events_;
  int current_ = 0;
};

// Copies between pageable memory and the card, through pinned memory.
class HostCopier {
 public:
  explicit HostCopier(const Card& card);

  // `source` is free again on return.
  void upload(std::byte* destination, std::span<const std::byte> source);
  // Returns when the bytes are there.
  void download(std::span<std::byte> destination, const std::byte* source);

 private:
  void copy_on_host(std::byte* destination, const std::byte* source, size_t bytes);

  const Card& card_;
  Staging staging_;
  std::span<std::byte> free_;
  ThreadPool threads_;
};

}  // namespace pergola::cuda

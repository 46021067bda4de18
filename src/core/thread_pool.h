#pragma once

#include <cstddef>
#include <memory>

namespace pergola {

// Workers for short fork-join loops. They spin briefly between loops, then sleep. One caller at a time.
class ThreadPool {
 public:
  // `thread_count` includes the caller; 0 means one per physical core that this process may use.
  explicit ThreadPool(int thread_count = 0);
  ~ThreadPool();

  int thread_count() const;

  // Calls body(index, thread) for each index below `count`, with thread below thread_count(). Rethrows the first
  // exception once all have ended.
  template <typename Body>
  void for_each(size_t count, const Body& body) {
    run(count, &body,
        [](const void* erased, size_t index, int thread) { (*static_cast<const Body*>(erased))(index, thread); });
  }

 private:
  using Call = void (*)(const void* body, size_t index, int thread);
  void run(size_t count, const void* body, Call call);

  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace pergola

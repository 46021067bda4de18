#pragma once

#include <algorithm>
#include <cstdint>
#include <ctime>
#include <utility>

#include "core/error.h"

namespace pergola {

// The input is sound, but asks for too much.
class TooCostly : public Error {
 public:
  using Error::Error;
};

// Limits the processor time of a series of calls that poll check() as they work: together they may take `burst`
// seconds more than `income` seconds each. Time that the thread spends waiting for a processor does not count.
class TimeAllowance {
 public:
  TimeAllowance(double burst, double income) : burst_(burst), income_(income), left_(burst) {}

  // Throws TooCostly from inside `work` once the allowance is spent.
  template <typename Work>
  auto spend(const Work& work) {
    const Call call(*this);
    return work();
  }

  static void check() {
    if (running_ == nullptr || ++running_->polls_ % polls_per_reading != 0) return;
    running_->charge();
    if (running_->left_ < 0) throw TooCostly("it takes too long, as it is very large or very ambiguous");
  }

 private:
  static constexpr uint64_t polls_per_reading = 1024;  // The clock is a system call.

  class Call {
   public:
    explicit Call(TimeAllowance& allowance) {
      allowance.left_ = std::min(allowance.burst_, allowance.left_ + allowance.income_);
      allowance.last_reading_ = thread_seconds();
      running_ = &allowance;
    }
    Call(const Call&) = delete;
    Call& operator=(const Call&) = delete;
    ~Call() { std::exchange(running_, nullptr)->charge(); }
  };

  static double thread_seconds() {
    timespec time{};
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return static_cast<double>(time.tv_sec) + 1e-9 * static_cast<double>(time.tv_nsec);
  }

  void charge() {
    const double now = thread_seconds();
    left_ -= now - std::exchange(last_reading_, now);
  }

  static inline thread_local TimeAllowance* running_ = nullptr;

  double burst_;
  double income_;
  double left_;
  double last_reading_ = 0;
  uint64_t polls_ = 0;
};

}  // namespace pergola

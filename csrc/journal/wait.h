#pragma once

#include <atomic>
#include <chrono>
#include <cstddef>

#include "base/settings.h"

namespace mpijax {

// Data that MPI is moving for this rank. Each poll moves only a few fragments, so no wait sleeps
// while there is much of it.
class InFlight {
 public:
  InFlight() = default;
  InFlight(const InFlight&) = delete;
  ~InFlight() { finish(); }

  void start(std::size_t bytes) {
    counted_ = bytes > 128 << 10;
    if (counted_) ++large_;
  }
  void finish() {
    if (counted_) --large_;
    counted_ = false;
  }
  static bool any_is_large() { return large_ != 0; }

 private:
  static inline std::atomic<int> large_{0};
  bool counted_ = false;
};

// The pause between two polls. It spins at first, then yields the core, then sleeps. It throws
// when the watchdog gives the call up.
class Wait {
 public:
  enum Reason {
    kForMemory,   // a flag in shared memory
    kForMessage,  // the caller polls MPI, which moves data only while it is polled
  };

  // Lets outstanding messages move while this rank waits outside MPI. Set when MPI is bound.
  static inline void (*keep_moving)() = nullptr;

  explicit Wait(Reason reason) : reason_(reason), spins_(settings.crowded ? 0 : 1000) {}

  void pause() {
    if (spins_ == 0) return rest();
    --spins_;
    if (reason_ != kForMemory) return;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");
#endif
  }

 private:
  void rest();

  Reason reason_;
  int spins_;
  std::chrono::steady_clock::time_point since_{};
};

}  // namespace mpijax

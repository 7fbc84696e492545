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
    if (bytes > 128 << 10) total_ += counted_ = bytes;
  }
  void finish() {
    if (counted_ != 0) total_ -= counted_;
    counted_ = 0;
  }
  // Of the large messages.
  static std::size_t total_bytes() { return total_; }

 private:
  static inline std::atomic<std::size_t> total_{0};
  std::size_t counted_ = 0;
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

  explicit Wait(Reason reason) : reason_(reason), spins_(settings.oversubscribed ? 0 : 1000) {}

  Wait(const Wait&) = delete;
  ~Wait() {
    if (since_ != decltype(since_){}) is_idle = false;
  }

  // Whether a wait for shared memory has got past its spinning.
  static inline std::atomic<bool> is_idle{false};

  // For a profile: the time in which waits have seen nothing happen. Timing slows each poll.
  static inline bool is_timed = false;
  static inline std::chrono::steady_clock::duration time_idle{};

  void pause() { is_timed ? timed_pause() : plain_pause(); }

 private:
  void plain_pause() {
    if (spins_ == 0) return rest();
    --spins_;
    if (reason_ != kForMemory) return;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");
#endif
  }

  void timed_pause();
  void rest();

  Reason reason_;
  int spins_;
  std::chrono::steady_clock::time_point since_{}, polled_from_{};
};

}  // namespace mpijax

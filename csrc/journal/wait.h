// The back-off for every loop that polls MPI or shared memory.
#pragma once

#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>

#include "base/settings.h"
#include "platform/processor.h"

namespace mpijax {

// Counts the non-blocking MPI calls of this rank, and the bytes of the large calls among them. Each
// poll of MPI moves only a few fragments of a message, so no Wait sleeps while a large message is
// in flight.
class InFlight {
 public:
  InFlight() = default;
  InFlight(const InFlight&) = delete;
  ~InFlight() { finish(); }

  void start(std::size_t bytes) {
    is_active_ = true;
    ++started_;
    if (bytes > 128 << 10) total_ += counted_ = bytes;
  }
  void finish() {
    if (!is_active_) return;
    is_active_ = false;
    ++finished_;
    if (counted_ != 0) total_ -= counted_;
  }
  // Returns whether any call is unfinished.
  static bool any() { return started_ != finished_; }
  // Returns the number of calls that have finished. A change shows that MPI is moving data.
  static std::uint64_t finished() { return finished_; }
  // Returns the total size of the messages in flight that are larger than 128 KiB.
  static std::size_t total_bytes() { return total_; }

 private:
  static inline std::atomic<std::size_t> total_{0};
  static inline std::atomic<std::uint64_t> started_{0}, finished_{0};
  std::size_t counted_ = 0;
  bool is_active_ = false;
};

// The back-off of one polling loop. Create a Wait before the loop, and call pause() after each
// unsuccessful poll.
//
// pause() spins at first, then yields the core, and finally sleeps. On an oversubscribed node it
// skips the spinning. pause() throws Error when the watchdog stops the call.
class Wait {
 public:
  enum Reason {
    kForMemory,   // The caller polls a flag in shared memory.
    kForMessage,  // The caller polls MPI, which moves data only while it is polled.
  };

  // Polls MPI, so that outstanding messages progress while this rank waits outside MPI. mpi::bind
  // sets this pointer.
  static inline void (*keep_moving)() = nullptr;

  explicit Wait(Reason reason) : reason_(reason), spins_(settings.oversubscribed ? 0 : 1000) {}

  Wait(const Wait&) = delete;
  ~Wait() {
    if (since_ != decltype(since_){}) is_idle = false;
  }

  // Whether a wait for shared memory has finished spinning, and so is known to be doing no work.
  static inline std::atomic<bool> is_idle{false};
  // Counts the unsuccessful polls after the spinning. A change shows that the waiting thread runs.
  static inline std::atomic<std::uint64_t> polls{0};

  // While `is_timed` is set, waits add the time in which nothing happened to `time_idle`. Only the
  // profiler sets `is_timed`, because reading the clock slows each poll.
  static inline bool is_timed = false;
  static inline std::chrono::steady_clock::duration time_idle{};

  void pause() { is_timed ? timed_pause() : plain_pause(); }

 private:
  void plain_pause() {
    if (spins_ == 0) return back_off();
    --spins_;
    if (reason_ == kForMemory) platform::spin_hint();
  }

  // Pauses, and adds the idle time to `time_idle`.
  void timed_pause();
  // Pauses after the spinning has ended. How it pauses depends on how long the wait has lasted.
  void back_off();

  Reason reason_;
  int spins_;
  // When the spinning ended, and when the latest timed poll began. Both are zero until then.
  std::chrono::steady_clock::time_point since_{}, polled_from_{};
};

}  // namespace mpijax

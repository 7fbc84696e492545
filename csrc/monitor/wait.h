#pragma once

#include <chrono>

#include "settings.h"

namespace mpijax {

// The pause between two polls. It spins at first, then yields the core, then sleeps. It throws
// when the watchdog gives the call up.
class Wait {
 public:
  enum Reason {
    kForMemory,   // a flag in shared memory
    kForMessage,  // the caller polls MPI, which moves data only while it is polled
  };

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

#pragma once

#include <atomic>
#include <thread>

namespace mpijax {

// For what every call touches and the watchdog seldom does. A mutex costs a tiny call a few per
// cent.
class SpinLock {
 public:
  void lock() {
    while (held_.exchange(true, std::memory_order_acquire)) std::this_thread::yield();
  }
  void unlock() { held_.store(false, std::memory_order_release); }

 private:
  std::atomic<bool> held_{false};
};

}  // namespace mpijax

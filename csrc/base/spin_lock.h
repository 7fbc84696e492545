// A lock that is cheaper than std::mutex when there is no contention.
#pragma once

#include <atomic>
#include <thread>

namespace mpijax {

// Guards data that every call writes and the watchdog thread seldom reads. A std::mutex would add a
// few per cent to the time of a tiny call.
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

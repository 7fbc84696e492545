// Decides when a waiting rank keeps spinning, yields its core, or sleeps.
#include "journal/wait.h"

#include <algorithm>
#include <thread>

#include "journal/journal.h"

namespace mpijax {

void Wait::timed_pause() {
  using namespace std::chrono_literals;
  const auto start = std::chrono::steady_clock::now();
  // Count the last poll as idle time too, unless it was a slow poll of MPI, which has moved data.
  if (polled_from_ != decltype(polled_from_){} &&
      (reason_ == kForMemory || start - polled_from_ < 5us))
    time_idle += start - polled_from_;
  plain_pause();
  polled_from_ = std::chrono::steady_clock::now();
  time_idle += polled_from_ - start;
}

void Wait::back_off() {
  using namespace std::chrono_literals;
  const auto now = std::chrono::steady_clock::now();
  if (since_ == decltype(since_){}) {
    since_ = now;
    ++journal::state.waits;
    is_idle = reason_ == kForMemory;
  }
  polls.store(polls.load(std::memory_order_relaxed) + 1, std::memory_order_release);
  journal::throw_if_stopped();
  const std::chrono::nanoseconds waited = now - since_;

  // Poll MPI too, because a peer may be blocked on an outstanding message from this rank.
  if (reason_ == kForMemory && waited > 20us && keep_moving) keep_moving();
  // In a large call, keep spinning for a few milliseconds. A yield would hand a whole time slice to
  // this rank's own Python thread, and a large call has many steps, at each of which the ranks
  // would wait for each other's time slices.
  if (!settings.oversubscribed && journal::state.bytes > 256 << 10 && waited < 4ms) return;
  // Yield for a long time before sleeping. A virtual core may take milliseconds to wake up, and
  // during that delay the peer would fall asleep too.
  const auto awake = reason_ == kForMessage ? 1000ms : settings.oversubscribed ? 2ms : 100ms;
  if (waited < awake || InFlight::total_bytes() != 0) return std::this_thread::yield();
  // Sleep for a small fraction of the time waited so far, which adds only a few per cent to the
  // wait.
  std::this_thread::sleep_for(std::min<std::chrono::nanoseconds>(waited / 64, 1ms));
}

}  // namespace mpijax

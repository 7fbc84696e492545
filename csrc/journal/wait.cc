#include "journal/wait.h"

#include <algorithm>
#include <thread>

#include "journal/journal.h"

namespace mpijax {

void Wait::timed_pause() {
  using namespace std::chrono_literals;
  const auto start = std::chrono::steady_clock::now();
  // A poll of MPI that takes longer has moved data.
  if (polled_from_ != decltype(polled_from_){} &&
      (reason_ == kForMemory || start - polled_from_ < 5us))
    time_idle += start - polled_from_;
  plain_pause();
  polled_from_ = std::chrono::steady_clock::now();
  time_idle += polled_from_ - start;
}

void Wait::rest() {
  using namespace std::chrono_literals;
  const auto now = std::chrono::steady_clock::now();
  if (since_ == decltype(since_){}) {
    since_ = now;
    ++journal::state.waits;
    is_idle = reason_ == kForMemory;
  }
  journal::throw_if_stopped();
  const std::chrono::nanoseconds waited = now - since_;

  // A peer may be held up by a message from this rank.
  if (reason_ == kForMemory && waited > 20us && keep_moving) keep_moving();
  // A yield gives the rank's own Python thread a whole time slice. In a call of many steps, the
  // ranks would wait for each other's slices at each of them.
  if (!settings.oversubscribed && journal::state.bytes > 256 << 10 && waited < 4ms) return;
  // A virtual core may take milliseconds to wake, and the peer would then fall asleep in turn.
  const auto awake = reason_ == kForMessage ? 1000ms : settings.oversubscribed ? 2ms : 100ms;
  if (waited < awake || InFlight::total_bytes() != 0) return std::this_thread::yield();
  // Short enough to add only a few per cent to the wait.
  std::this_thread::sleep_for(std::min<std::chrono::nanoseconds>(waited / 64, 1ms));
}

}  // namespace mpijax

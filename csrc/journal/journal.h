// The call in progress and the last few before it, for the watchdog.
#pragma once

#include <atomic>
#include <cstdint>
#include <string>

#include "base/call.h"

namespace mpijax::journal {

inline constexpr std::int64_t kNoCommunicator = -1;
inline constexpr int kAllRanks = -1, kAnyRank = -2;

// Written by the call in progress, without a lock.
struct State {
  std::atomic<bool> busy{false};
  std::atomic<std::uint64_t> serial{0};  // counts the calls
  std::atomic<std::uint64_t> waits{0};   // counts the long waits within them
  std::atomic<int> peer{kAllRanks};      // whom the call needs
  std::atomic<std::uint64_t> sequence_number{
      0};  // for kAllRanks: which collective, counted by status_table::SequenceNumber
  std::atomic<std::size_t> bytes{0};       // that its collective moves
  std::atomic<bool> on_gpu{false};         // where it may be waiting for this rank's own kernels
  std::atomic<bool> awaits_stream{false};  // and does so now
  std::atomic<std::uint64_t> stopped{0};   // the serial of the call that the watchdog has given up
};
inline State state;

inline void await(int peer, std::uint64_t turn = 0) {
  state.peer.store(peer, std::memory_order_relaxed);
  state.sequence_number.store(turn, std::memory_order_relaxed);
}

// Lives as long as one call.
class Activity {
 public:
  Activity(std::int64_t comm_id, const Call& call);
  Activity(const Activity&) = delete;
  ~Activity() { state.busy.store(false, std::memory_order_release); }
};

struct Entry {
  std::int64_t comm_id;
  std::uint64_t signature;
  std::string call;  // "barrier() at train.py:12"
};
Entry current();
std::string recent();

// Makes the call with this serial throw `reason` from its wait.
void stop(std::uint64_t serial, std::string reason);
void throw_if_stopped();

}  // namespace mpijax::journal

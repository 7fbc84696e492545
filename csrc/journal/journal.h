// Records the call in progress and the last few calls before it.
//
// The thread that makes a call writes the journal. The watchdog thread reads the journal to find
// out what a blocked call waits for, and uses stop() to make that call throw. A process has at most
// one call in progress at a time.
#pragma once

#include <atomic>
#include <cstdint>
#include <string>

#include "base/call.h"

namespace mpijax::journal {

inline constexpr std::int64_t kNoCommunicator = -1;
// Values of State::peer for a collective, and for a receive from any source.
inline constexpr int kAllRanks = -1, kAnyRank = -2;

// The state of the call in progress. The fields are atomic, so they are accessed without a lock.
struct State {
  // Whether a call is in progress.
  std::atomic<bool> busy{false};
  // The number of calls so far, which also identifies the latest call.
  std::atomic<std::uint64_t> serial{0};
  // The number of long waits so far. A change tells the watchdog that the call has made progress.
  std::atomic<std::uint64_t> waits{0};
  // The rank that the call waits for, or kAllRanks, or kAnyRank.
  std::atomic<int> peer{kAllRanks};
  // If `peer` is kAllRanks, the collective's number, as counted by status_table::SequenceNumber.
  std::atomic<std::uint64_t> sequence_number{0};
  // The number of bytes that the call's collective moves.
  std::atomic<std::size_t> bytes{0};
  // Whether the call runs on a GPU, where it may have to wait for this rank's own kernels.
  std::atomic<bool> on_gpu{false};
  // Whether the call is waiting for its GPU stream right now.
  std::atomic<bool> awaits_stream{false};
  // The serial number of the call that the watchdog has stopped.
  std::atomic<std::uint64_t> stopped{0};
};
inline State state;

// Records which rank, or which collective, the call in progress waits for.
inline void await(int peer, std::uint64_t sequence_number = 0) {
  state.peer.store(peer, std::memory_order_relaxed);
  state.sequence_number.store(sequence_number, std::memory_order_relaxed);
}

// Marks a call as in progress for the lifetime of this object. The constructor throws
// RecoverableError if another thread is already in a call.
class Activity {
 public:
  Activity(std::int64_t comm_id, const Call& call);
  Activity(const Activity&) = delete;
  ~Activity() { state.busy.store(false, std::memory_order_release); }
};

// A copy of one call's record.
struct Entry {
  std::int64_t comm_id;
  std::uint64_t signature;
  std::string call;  // For example, "barrier() at train.py:12".
};
// Returns the call in progress, or the latest call if none is in progress.
Entry current();
// Returns the last few calls, oldest first, each on a new line.
std::string recent();

// Makes the call with this serial number throw Error(reason) from its wait loop.
void stop(std::uint64_t serial, std::string reason);
// Throws if stop() was called for the call in progress.
void throw_if_stopped();

}  // namespace mpijax::journal

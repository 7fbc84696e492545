// Detects ranks of one node that wait for each other, in collectives or messages on any
// communicators.
//
// Each rank's watchdog publishes the call in which the rank is blocked. A set of ranks is
// deadlocked if no rank in the set can continue until another rank in the set does. A rank that is
// merely slow is not in a call, so it is never in such a set, and neither is any rank that it could
// unblock.
//
// A deadlock is an error only if it is certain. A process makes one mpijax call at a time, so a
// blocked rank can neither write to shared memory nor enter a collective, whatever its Python
// threads do. But a blocked rank can still complete a peer's message: any of its threads may call
// mpi4py, and MPI does not tell whether it is still delivering earlier messages. Ranks that wait
// for each other through a message therefore get a warning, and keep waiting.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace mpijax::deadlock {

// The steady clock is the same in all processes of a node, so ranks can compare their timestamps.
using Clock = std::chrono::steady_clock;

// What a blocked call waits for.
enum class Awaited {
  kSharedMemory,  // A write to shared memory. The rank is known to be doing nothing meanwhile.
  kCollective,    // The end of an MPI collective, in which the rank may be working.
  kMessage,       // A message to or from a peer.
};

// The facts about a blocked call that have a fixed size.
struct CallState {
  std::uint64_t serial, signature, sequence_number;  // These identify the call; see journal.h.
  Awaited awaited;
  bool has_requests;  // Whether MPI has unfinished non-blocking calls of this rank.
  // The process ran without progress from `since` to `until`, and was still blocked after `until`.
  Clock::time_point since, until;
  double moving_seconds;  // How long the call's data could still take to move.
};

// The call in which this rank is blocked.
struct BlockedCall {
  CallState state;
  std::string call;  // The text for the error message.
  // The world ranks that the call waits for. The call needs every rank in `needs_all_of`, and at
  // least one rank in `needs_any_of` unless that list is empty.
  std::vector<int> needs_all_of, needs_any_of;
};

// Publishes this rank's blocked call, and returns the error message if the rank is certain to be
// deadlocked. If a deadlock is only likely, one of its ranks prints a warning. The watchdog calls
// this function on every tick while the rank is blocked.
std::optional<std::string> check(const BlockedCall& own);
// Publishes that this rank is no longer blocked.
void clear();

// Sets how long ranks must be blocked before they can count as deadlocked, and returns the previous
// value. Tests shorten the delay.
double set_delay(double seconds);

}  // namespace mpijax::deadlock

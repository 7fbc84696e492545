// Detects ranks of one node that wait for each other, in collectives or messages on any
// communicators.
//
// Each rank's watchdog publishes the call in which the rank is blocked. A set of ranks is
// deadlocked if no rank in the set can continue until another rank in the set does. A rank that is
// merely slow is not in a call, so it is never in such a set, and neither is any rank that it could
// unblock.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace mpijax::deadlock {

// The call in which this rank is blocked.
struct BlockedCall {
  std::uint64_t serial, signature;  // These identify the call; see journal.h.
  std::string call;                 // The text for the error message.
  double seconds;                   // How long the watchdog has seen no progress.
  double moving_seconds;            // How long the call's data could still take to move.
  // Whether the rank is known to be doing nothing. A rank in an MPI collective may be working.
  bool is_idle;
  // The world ranks that the call waits for. The call needs every rank in `needs_all_of`, and at
  // least one rank in `needs_any_of` unless that list is empty.
  std::vector<int> needs_all_of, needs_any_of;
};

// Publishes this rank's blocked call, and returns the error message if the rank is known to be
// deadlocked. The watchdog calls this function on every tick while the rank is blocked.
std::optional<std::string> check(const BlockedCall& own);
// Publishes that this rank is no longer blocked.
void clear();

}  // namespace mpijax::deadlock

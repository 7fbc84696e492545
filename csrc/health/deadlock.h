// Finds ranks of one node that wait for each other, on any communicators and for any messages.
//
// Each watchdog posts what its rank is blocked in. A set of ranks is deadlocked if none of them can
// go on unless another of the set does. A slow rank is in no call, so it is in no such set, and
// neither is any rank that it could release.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace mpijax::deadlock {

struct Blockage {
  std::uint64_t serial, signature;
  std::string call;
  double seconds;         // for which the watchdog has seen no change
  double moving_seconds;  // that its data could still take to move
  bool is_idle;           // known to be doing nothing, unlike a call inside MPI
  // World ranks. It needs each of the first, and at least one of the second if that has any.
  std::vector<int> needs_each, needs_one;
};

// On every tick of the watchdog: this rank's blockage, or that it has none. Gives the report once
// the rank is known to be in a deadlock.
std::optional<std::string> check(const Blockage& own);
void clear();

}  // namespace mpijax::deadlock

// Accumulates the time and traffic of calls by source line and function, while a profile is being
// recorded.
#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/call.h"

namespace mpijax::profile {

using Clock = std::chrono::steady_clock;

// The totals for one public function at one source line.
struct Counters {
  std::string site, function;
  std::uint64_t calls = 0, bytes = 0;
  // The seconds spent moving data, and the seconds spent waiting for other ranks.
  double moving = 0, waiting = 0;
  // For each world rank, the number of calls in which that rank was the last to arrive.
  std::map<int, std::uint64_t> last;
};

// Sets the active profiles. Each scope is the sorted list of world ranks that take part in one
// profile. With no scopes, nothing is recorded.
void set_scopes(std::vector<std::vector<int>> scopes);
// Returns the totals of everything that was recorded since the process began.
std::vector<Counters> counters();

// The state of one communicator's profiling barriers. While profiling, the ranks synchronise before
// each collective, which separates the time spent waiting from the time spent moving data.
class ProfileBarriers {
 public:
  // Returns whether the barriers are enabled. They are enabled only if one scope contains all these
  // ranks, because every rank must take part.
  bool are_enabled(std::span<const int> world_ranks);
  // The end of the latest barrier, or the time at which the scopes last changed.
  Clock::time_point latest;

 private:
  // The result of are_enabled is cached until the scopes change, which starts a new epoch.
  std::uint64_t epoch_ = 0;
  bool are_enabled_ = false;
};

// Times the call in progress. `current` is null outside a call, and when no profile is being
// recorded.
class Measurement {
 public:
  static inline Measurement* current = nullptr;

  Measurement();
  Measurement(const Measurement&) = delete;
  ~Measurement();

  // The timing of the profiling barrier, if the call had one. The barrier's time does not count as
  // moving data.
  struct BarrierTiming {
    Clock::time_point began, ended;
    Clock::duration waited;
    int last;  // The communicator rank that arrived last.
  };
  std::optional<BarrierTiming> barrier;

  // Adds the finished call to the counters. `world_ranks` lists the communicator's members.
  void record(const Call& call, std::size_t bytes, std::span<const int> world_ranks) const;

 private:
  Clock::time_point began_ = Clock::now();
};

}  // namespace mpijax::profile

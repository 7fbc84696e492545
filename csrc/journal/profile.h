// Adds up the calls by source line and function, while a profile is being taken.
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

struct Counters {
  std::string site, function;
  std::uint64_t calls = 0, bytes = 0;
  double moving = 0, waiting = 0;     // seconds
  std::map<int, std::uint64_t> last;  // how often each world rank was the one to be waited for
};

// Each scope is a list of world ranks, in order. With none, nothing is recorded.
void set_scopes(std::vector<std::vector<int>> scopes);
// Since the process began.
std::vector<Counters> counters();

// When the ranks of one communicator were last known to be at the same point.
class Meetings {
 public:
  // Whether they are all within one scope, and so meet before each collective.
  bool are_held(std::span<const int> world_ranks);
  Clock::time_point latest;

 private:
  std::uint64_t epoch_ = 0;
  bool are_held_ = false;
};

// The call in progress. There is none while no profile is being taken.
class Measurement {
 public:
  static inline Measurement* current = nullptr;

  Measurement();
  Measurement(const Measurement&) = delete;
  ~Measurement();

  // Of a call in which all ranks meet first. The meeting does not count as moving data.
  struct Meeting {
    Clock::time_point began, ended;
    Clock::duration waited;
    int last;
  };
  std::optional<Meeting> meeting;

  void record(const Call& call, std::size_t bytes, std::span<const int> world_ranks) const;

 private:
  Clock::time_point began_ = Clock::now();
};

}  // namespace mpijax::profile

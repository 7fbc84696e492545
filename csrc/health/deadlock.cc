// Publishes each rank's blocked call in the status table, and searches the resulting wait-for graph
// for a deadlock.
#include "health/deadlock.h"

#include <algorithm>
#include <bitset>
#include <chrono>

#include "base/error.h"
#include "health/status_table.h"

namespace mpijax::deadlock {
namespace {

// The steady clock is the same in all processes of a node, so ranks can compare their timestamps.
using Clock = std::chrono::steady_clock;
// A set of ranks, indexed by local rank.
using Ranks = std::bitset<1024>;

// A rank must be blocked for this long before it can count as deadlocked.
constexpr double kMinBlockedSeconds = 2;
// An older record is ignored, because its process may have been suspended.
constexpr auto kStale = std::chrono::milliseconds(500);
constexpr std::size_t kMaxLines = 8;

// A BlockedCall in a form that can live in shared memory.
struct WaitRecord {
  Clock::time_point at;  // When the record was written; zero if the rank is not blocked.
  std::uint64_t serial, signature;
  double seconds, moving_seconds;
  bool is_idle;
  Ranks needs_all_of, needs_any_of;
  char call[320];
};

// One rank's part of the shared memory.
struct SharedState {
  // Guards the other fields. Nobody waits long for this lock, because its holder may be suspended
  // or dead.
  std::atomic<bool> locked;
  WaitRecord record;
  // The first rank to find a deadlock writes the report here for every rank involved, with the
  // serial number of that rank's call. The other ranks could not find the deadlock themselves,
  // because it disappears as soon as the first rank raises.
  std::uint64_t deadlocked_serial;
  char report[3200];
};
static_assert(sizeof(SharedState) <= status_table::kDeadlockStateBytes);

// Calls use(state) for a local rank with the lock held. Returns false if the lock stays taken.
template <class Use>
bool with_shared_state(std::size_t local_rank, Use use) {
  SharedState& shared =
      *reinterpret_cast<SharedState*>(status_table::deadlock_state_of(local_rank));
  for (int tries = 0; shared.locked.exchange(true, std::memory_order_acquire); ++tries) {
    if (tries == 10000) return false;
  }
  use(shared);
  shared.locked.store(false, std::memory_order_release);
  return true;
}

// Copies a string into a fixed-size array, truncating it if necessary.
template <std::size_t kSize>
void assign(char (&to)[kSize], const std::string& from) {
  to[from.copy(to, kSize - 1)] = '\0';
}

// Converts world ranks to local ranks, and drops the ranks on other nodes.
Ranks on_this_node(const std::vector<int>& world_ranks) {
  Ranks local_ranks;
  for (const int rank : world_ranks) {
    if (const auto local_rank = status_table::local_rank_of(rank)) local_ranks.set(*local_rank);
  }
  return local_ranks;
}

// Returns the deadlocked ranks. The search starts from all blocked ranks. It repeatedly removes
// each rank that has not been blocked for long, or that a rank outside the set could unblock.
Ranks deadlocked(const std::vector<WaitRecord>& all) {
  const auto now = Clock::now();
  Ranks set;
  double longest_move = 0;
  for (std::size_t i = 0; i < all.size(); ++i) {
    set[i] = now - all[i].at < kStale;
    if (set[i]) longest_move = std::max(longest_move, all[i].moving_seconds);
  }
  const auto is_blocked_by_set = [&](const WaitRecord& p) {
    if (p.seconds < kMinBlockedSeconds + longest_move) return false;
    if ((p.needs_all_of & set).any()) return true;
    if (p.needs_any_of.none() || (p.needs_any_of & ~set).any()) return false;
    // Every rank that could unblock this rank is in the set. That is a deadlock, unless all of them
    // are inside MPI in the same call, where they may still be working.
    for (std::size_t i = 0; i < all.size(); ++i) {
      if (p.needs_any_of[i] && (p.is_idle || all[i].signature != p.signature)) return true;
    }
    return false;
  };
  for (Ranks before; before != set;) {
    before = set;
    for (std::size_t i = 0; i < all.size(); ++i) set[i] = set[i] && is_blocked_by_set(all[i]);
  }
  return set;
}

std::string describe(const std::vector<WaitRecord>& all, const Ranks& set) {
  std::string report = "deadlock: these ranks wait for each other.";
  for (std::size_t i = 0, lines = 0; i < all.size() && lines < kMaxLines; ++i) {
    if (!set[i]) continue;
    report += text("\n  rank ", status_table::local_ranks()[i], " waits ", all[i].call);
    ++lines;
  }
  if (set.count() > kMaxLines) report += text("\n  and ", set.count() - kMaxLines, " more");
  return report + "\nAll ranks must make their calls in the same order, and stop a loop together.";
}

bool can_detect() {
  return !status_table::local_ranks().empty() &&
         status_table::local_ranks().size() <= Ranks().size();
}

}  // namespace

void clear() {
  if (can_detect())
    with_shared_state(status_table::own_local_rank(), [](SharedState& n) { n.record.at = {}; });
}

std::optional<std::string> check(const BlockedCall& own) {
  if (!can_detect()) return {};
  WaitRecord record{Clock::now(),
                    own.serial,
                    own.signature,
                    own.seconds,
                    own.moving_seconds,
                    own.is_idle,
                    on_this_node(own.needs_all_of),
                    on_this_node(own.needs_any_of),
                    {}};
  // If a rank on another node could unblock this rank, `needs_any_of` proves nothing.
  if (record.needs_any_of.count() != own.needs_any_of.size()) record.needs_any_of.reset();
  assign(record.call, own.call);
  std::optional<std::string> report;
  with_shared_state(status_table::own_local_rank(), [&](SharedState& shared) {
    shared.record = record;
    if (shared.deadlocked_serial == own.serial) report = shared.report;
  });
  if (report || own.seconds < kMinBlockedSeconds) return report;

  std::vector<WaitRecord> all(status_table::local_ranks().size());
  for (std::size_t i = 0; i < all.size(); ++i)
    with_shared_state(i, [&](SharedState& shared) { all[i] = shared.record; });
  const Ranks set = deadlocked(all);
  if (!set[status_table::own_local_rank()]) return {};
  report = describe(all, set);
  for (std::size_t i = 0; i < all.size(); ++i) {
    if (!set[i]) continue;
    with_shared_state(i, [&](SharedState& shared) {
      shared.deadlocked_serial = all[i].serial;
      assign(shared.report, *report);
    });
  }
  return report;
}

}  // namespace mpijax::deadlock

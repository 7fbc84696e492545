// Publishes each rank's blocked call in the status table, and searches the resulting wait-for graph
// for a deadlock.
#include "health/deadlock.h"

#include <algorithm>
#include <bitset>
#include <functional>
#include <set>

#include "base/error.h"
#include "health/status_table.h"

namespace mpijax::deadlock {
namespace {

// A set of ranks, indexed by local rank.
using Ranks = std::bitset<1024>;

// A rank must be blocked for this many seconds before it can count as deadlocked.
std::atomic<double> delay{2};
// A warning needs a longer wait than an error, so that no warning precedes a certain deadlock.
constexpr double kWarningDelayFactor = 1.5;
// An older record is ignored, because its process may have been suspended.
constexpr auto kStale = std::chrono::milliseconds(500);
constexpr std::size_t kMaxLines = 8;

// A BlockedCall in a form that can live in shared memory.
struct WaitRecord : CallState {
  Ranks needs_all_of, needs_any_of;
  char call[320];
};

// One rank's part of the shared memory.
struct SharedState {
  // Guards the other fields. Nobody waits long for this lock, because its holder may be suspended
  // or dead.
  std::atomic<bool> locked;
  WaitRecord record;  // `until` is zero if the rank is not blocked.
  // The serial number of this rank's latest call that was part of a likely deadlock.
  std::uint64_t warned_serial;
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

using Records = std::vector<WaitRecord>;  // Indexed by local rank.

// Returns the ranks of `set` for whose record `holds` returns true.
template <class Predicate>
Ranks select(const Records& all, Ranks set, Predicate holds) {
  for (std::size_t i = 0; i < all.size(); ++i) set[i] = set[i] && holds(all[i]);
  return set;
}

// Returns whether every rank that could unblock `own` is in `set`.
bool needs_only(const WaitRecord& own, const Ranks& set) {
  return own.needs_any_of.any() && (own.needs_any_of & ~set).none();
}

// Returns whether `own` is unlikely to end while the ranks of `set` stay blocked.
bool is_likely_blocked_by(const WaitRecord& own, const Ranks& set, const Records& all) {
  if ((own.needs_all_of & set).any()) return true;
  if (!needs_only(own, set)) return false;
  // Ranks that are all inside MPI in the same call may still be working.
  const auto is_other_call = [&](const WaitRecord& r) { return r.signature != own.signature; };
  return own.awaited != Awaited::kCollective || select(all, own.needs_any_of, is_other_call).any();
}

// Returns whether `own` cannot end while the ranks of `set` stay blocked.
bool is_certainly_blocked_by(const WaitRecord& own, const Ranks& set, const Records& all) {
  if (own.awaited == Awaited::kSharedMemory)
    return (own.needs_all_of & set).any() || needs_only(own, set);
  // Ranks may start non-blocking collectives on two communicators in different orders, so the
  // sequence numbers of a rank with requests do not prove that another rank is missing.
  if (own.awaited == Awaited::kMessage || own.has_requests) return false;
  // An MPI collective such as a broadcast may need only some ranks, so all ranks must be blocked.
  // Ranks that have finished the collective prove nothing, because its data may still be moving.
  // Some rank must be missing, or must have made a different call in the collective's place.
  const auto members_of = [&](const WaitRecord& r) {
    return Ranks(r.needs_any_of).set(&r - all.data());
  };
  const auto is_in_its_place = [&](const WaitRecord& r) {
    const bool has_same_members = members_of(r) == members_of(own);
    return has_same_members && own.sequence_number != 0 &&
           r.sequence_number == own.sequence_number && r.signature != own.signature;
  };
  return needs_only(own, set) &&
         (own.needs_all_of.any() || select(all, own.needs_any_of, is_in_its_place).any());
}

// Returns the ranks of `set` that have been blocked by each other for `seconds`, plus the time that
// their data could take to move. The search repeatedly removes each rank that a rank outside the
// set could unblock.
template <class IsBlockedBy>
Ranks deadlocked(const Records& all, Ranks set, double seconds, IsBlockedBy is_blocked_by) {
  const auto now = Clock::now();
  set = select(all, set, [&](const WaitRecord& r) { return now - r.until < kStale; });
  double longest_move = 0;
  for (std::size_t i = 0; i < all.size(); ++i) {
    if (set[i]) longest_move = std::max(longest_move, all[i].moving_seconds);
  }
  const std::chrono::duration<double> shortest_wait(seconds + longest_move);
  set = select(all, set, [&](const WaitRecord& r) { return r.until - r.since >= shortest_wait; });
  for (Ranks before; before != set;) {
    before = set;
    set = select(all, before, [&](const WaitRecord& own) {
      // A rank that blocked after `own` was last checked may have unblocked `own` first.
      const auto blocked_earlier = [&](const WaitRecord& r) { return r.since < own.until; };
      return is_blocked_by(own, select(all, before, blocked_earlier), all);
    });
  }
  return set;
}

// Lists the calls of the ranks in `set`, and ends with the rule that such ranks have broken.
std::string describe(const Records& all, const Ranks& set) {
  std::string report = "these ranks wait for each other.";
  for (std::size_t i = 0, lines = 0; i < all.size() && lines < kMaxLines; ++i) {
    if (!set[i]) continue;
    report += text("\n  rank ", status_table::local_ranks()[i], " waits ", all[i].call);
    ++lines;
  }
  if (set.count() > kMaxLines) report += text("\n  and ", set.count() - kMaxLines, " more");
  return report + "\nAll ranks must make their calls in the same order, and stop a loop together.";
}

// Prints a warning if this rank is the lowest rank in a likely deadlock. `unwarned` are the ranks
// whose calls have not been part of a warning yet.
void warn_if_likely(const Records& all, const Ranks& unwarned) {
  const Ranks set = deadlocked(all, unwarned, delay * kWarningDelayFactor, is_likely_blocked_by);
  const int own = status_table::own_local_rank();
  if (!set[own] || (set >> own).count() != set.count()) return;
  for (std::size_t i = 0; i < all.size(); ++i) {
    if (set[i])
      with_shared_state(i, [&](SharedState& shared) { shared.warned_serial = all[i].serial; });
  }
  // A correct program may repeat the same wait in every step, so each warning is printed once. The
  // set is never destroyed, because the watchdog thread runs until the process ends.
  static auto& printed = *new std::set<std::size_t>;
  const std::string report = describe(all, set);
  if (!printed.insert(std::hash<std::string>{}(report)).second) return;
  say("possible deadlock: ", report,
      " The ranks are still waiting, because an mpi4py call or a message in flight could release "
      "them; set MPIJAX_TIMEOUT=<seconds> to make a long wait an error.");
}

bool can_detect() {
  return !status_table::local_ranks().empty() &&
         status_table::local_ranks().size() <= Ranks().size();
}

}  // namespace

void clear() {
  if (can_detect())
    with_shared_state(status_table::own_local_rank(), [](SharedState& n) { n.record.until = {}; });
}

std::optional<std::string> check(const BlockedCall& own) {
  if (!can_detect()) return {};
  WaitRecord record{own.state, on_this_node(own.needs_all_of), on_this_node(own.needs_any_of), {}};
  // If a rank on another node could unblock this rank, `needs_any_of` proves nothing.
  if (record.needs_any_of.count() != own.needs_any_of.size()) record.needs_any_of.reset();
  assign(record.call, own.call);
  std::optional<std::string> report;
  with_shared_state(status_table::own_local_rank(), [&](SharedState& shared) {
    shared.record = record;
    if (shared.deadlocked_serial == record.serial) report = shared.report;
  });
  if (report || record.until - record.since < std::chrono::duration<double>(delay.load()))
    return report;

  Records all(status_table::local_ranks().size());
  Ranks readable, unwarned;
  for (std::size_t i = 0; i < all.size(); ++i) {
    readable[i] = with_shared_state(i, [&](SharedState& shared) {
      all[i] = shared.record;
      unwarned[i] = shared.warned_serial != shared.record.serial;
    });
  }
  const Ranks set = deadlocked(all, readable, delay, is_certainly_blocked_by);
  if (!set[status_table::own_local_rank()]) {
    warn_if_likely(all, unwarned & ~set);
    return {};
  }
  report = "deadlock: " + describe(all, set);
  for (std::size_t i = 0; i < all.size(); ++i) {
    if (!set[i]) continue;
    with_shared_state(i, [&](SharedState& shared) {
      shared.deadlocked_serial = all[i].serial;
      assign(shared.report, *report);
    });
  }
  return report;
}

double set_delay(double seconds) { return delay.exchange(seconds); }

}  // namespace mpijax::deadlock

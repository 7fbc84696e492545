#include "health/deadlock.h"

#include <algorithm>
#include <bitset>
#include <chrono>

#include "base/error.h"
#include "health/status_table.h"

namespace mpijax::deadlock {
namespace {

using Clock = std::chrono::steady_clock;  // the same in all processes of a node
using Ranks = std::bitset<1024>;          // by place on the node

constexpr double kCertainSeconds = 2;
constexpr auto kStale = std::chrono::milliseconds(500);  // as from a process that was suspended
constexpr std::size_t kMostLines = 8;

struct Posting {
  Clock::time_point at;  // long ago if the rank is not blocked
  std::uint64_t serial, signature;
  double seconds, moving_seconds;
  bool is_idle;
  Ranks needs_each, needs_one;
  char call[320];
};

struct Notes {
  // Only tried, since its holder may be suspended or dead.
  std::atomic<bool> locked;
  Posting posting;
  // The first rank to find a deadlock tells the others, for whom it is over once that one raises.
  std::uint64_t deadlocked_serial;
  char report[3200];
};
static_assert(sizeof(Notes) <= status_table::kNoteBytes);

template <class Use>
bool with_notes(std::size_t place, Use use) {
  Notes& notes = *reinterpret_cast<Notes*>(status_table::notes_of(place));
  for (int tries = 0; notes.locked.exchange(true, std::memory_order_acquire); ++tries) {
    if (tries == 10000) return false;
  }
  use(notes);
  notes.locked.store(false, std::memory_order_release);
  return true;
}

template <std::size_t kSize>
void assign(char (&to)[kSize], const std::string& from) {
  to[from.copy(to, kSize - 1)] = '\0';
}

Ranks on_this_node(const std::vector<int>& world_ranks) {
  Ranks places;
  for (const int rank : world_ranks) {
    if (const auto place = status_table::local_rank_of(rank)) places.set(*place);
  }
  return places;
}

// Starts from all that have been blocked for long, and drops those that an outsider could release.
Ranks deadlocked(const std::vector<Posting>& all) {
  const auto now = Clock::now();
  Ranks set;
  double longest_move = 0;
  for (std::size_t i = 0; i < all.size(); ++i) {
    set[i] = now - all[i].at < kStale;
    if (set[i]) longest_move = std::max(longest_move, all[i].moving_seconds);
  }
  const auto is_held = [&](const Posting& p) {
    if (p.seconds < kCertainSeconds + longest_move) return false;
    if ((p.needs_each & set).any()) return true;
    if (p.needs_one.none() || (p.needs_one & ~set).any()) return false;
    // Ranks that are all in one call inside MPI may be at work on it.
    for (std::size_t i = 0; i < all.size(); ++i) {
      if (p.needs_one[i] && (p.is_idle || all[i].signature != p.signature)) return true;
    }
    return false;
  };
  for (Ranks before; before != set;) {
    before = set;
    for (std::size_t i = 0; i < all.size(); ++i) set[i] = set[i] && is_held(all[i]);
  }
  return set;
}

std::string describe(const std::vector<Posting>& all, const Ranks& set) {
  std::string report = "deadlock: these ranks wait for each other.";
  for (std::size_t i = 0, lines = 0; i < all.size() && lines < kMostLines; ++i) {
    if (!set[i]) continue;
    report += text("\n  rank ", status_table::local_ranks()[i], " waits ", all[i].call);
    ++lines;
  }
  if (set.count() > kMostLines) report += text("\n  and ", set.count() - kMostLines, " more");
  return report + "\nAll ranks must make their calls in the same order, and stop a loop together.";
}

bool can_tell() {
  return !status_table::local_ranks().empty() &&
         status_table::local_ranks().size() <= Ranks().size();
}

}  // namespace

void clear() {
  if (can_tell()) with_notes(status_table::own_local_rank(), [](Notes& n) { n.posting.at = {}; });
}

std::optional<std::string> check(const Blockage& own) {
  if (!can_tell()) return {};
  Posting posting{Clock::now(),
                  own.serial,
                  own.signature,
                  own.seconds,
                  own.moving_seconds,
                  own.is_idle,
                  on_this_node(own.needs_each),
                  on_this_node(own.needs_one),
                  {}};
  if (posting.needs_one.count() != own.needs_one.size()) posting.needs_one.reset();
  assign(posting.call, own.call);
  std::optional<std::string> report;
  with_notes(status_table::own_local_rank(), [&](Notes& notes) {
    notes.posting = posting;
    if (notes.deadlocked_serial == own.serial) report = notes.report;
  });
  if (report || own.seconds < kCertainSeconds) return report;

  std::vector<Posting> all(status_table::local_ranks().size());
  for (std::size_t i = 0; i < all.size(); ++i)
    with_notes(i, [&](Notes& notes) { all[i] = notes.posting; });
  const Ranks set = deadlocked(all);
  if (!set[status_table::own_local_rank()]) return {};
  report = describe(all, set);
  for (std::size_t i = 0; i < all.size(); ++i) {
    if (!set[i]) continue;
    with_notes(i, [&](Notes& notes) {
      notes.deadlocked_serial = all[i].serial;
      assign(notes.report, *report);
    });
  }
  return report;
}

}  // namespace mpijax::deadlock

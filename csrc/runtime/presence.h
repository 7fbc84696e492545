// What the ranks of one node know about each other without asking, on any transport: who is still
// there, and how many collectives each has entered.
#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "base/group.h"

namespace mpijax::presence {

// Collective over the node, whose ranks have these world ranks. Gives whether they can see each
// other; if not, nothing is known.
bool open(Group node, std::vector<int> world_ranks);

// The world ranks on this node, or none if nothing is known.
std::span<const int> neighbours();
std::optional<int> local_rank_of(int world_rank);
int own_local_rank();

// Zeroed memory of each rank's, for deadlock.h.
inline constexpr std::size_t kNoteBytes = 4096;
std::byte* notes_of(std::size_t local_rank);

// How far a rank is on its way out.
enum class Stage {
  kRunning,
  kAlarmed,   // it has had a Ctrl-C or a failed call, and may be saving its work
  kEnding,    // Python is waiting for its threads, and then runs its exit handlers
  kLeft,      // it will make no more calls
  kFinished,  // it has nothing left to lose
};

// Only ever forward. It may be called from a signal handler.
void advance(Stage stage);
Stage own_stage();
// A rank on another node counts as running.
Stage stage_of(int world_rank);

// Whether a rank of this node is past kRunning, alive, and not yet finished.
bool anyone_is_saving();

// The status with which this rank has failed, and the highest on the node.
void post_status(int status);
int worst_status();

// Counts the collectives that this rank enters among one set of ranks. Communicators of the same
// ranks share a count: to avoid a deadlock, all must call on them in the same order anyway.
class Turns {
 public:
  explicit Turns(std::span<const int> world_ranks);

  std::uint64_t enter() { return add(1); }
  void take_back() { add(-1); }

  // Whether that rank is known not to have entered this turn.
  bool is_behind(int world_rank, std::uint64_t turn) const;

 private:
  std::uint64_t add(int step) {
    if (!count_) return 0;
    const std::uint64_t turn = count_->load(std::memory_order_relaxed) + step;
    count_->store(turn, std::memory_order_relaxed);
    return turn;
  }

  std::uint64_t key_;
  std::atomic<std::uint64_t>* count_ = nullptr;
};

enum class Fate { kPresent, kLeft, kDied };  // a rank on another node counts as present
Fate fate_of(int world_rank);

}  // namespace mpijax::presence

// What the ranks of one node know about each other without asking, on any transport: who is still
// there, how many collectives each has entered, and who has fallen out of step.
#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/group.h"

namespace mpijax::status_table {

// Collective over the node, whose ranks have these world ranks. Gives whether they can see each
// other; if not, nothing is known.
bool open(Group node, std::vector<int> world_ranks);

// The world ranks on this node, or none if nothing is known.
std::span<const int> local_ranks();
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
// Back from kAlarmed, once the program has recovered.
void clear_alarm();
Stage own_stage();

// Whether a rank of this node is past kRunning, alive, and not yet finished.
bool anyone_is_saving();

// The status with which this rank has failed, and the highest on the node.
void post_status(int status);
int worst_status();

// Counts the collectives that this rank enters among one set of ranks. Communicators of the same
// ranks share a count: to avoid a deadlock, all must call on them in the same order anyway.
class SequenceNumber {
 public:
  explicit SequenceNumber(std::span<const int> world_ranks);

  std::uint64_t enter() { return add(1); }
  void take_back() { add(-1); }
  std::uint64_t add(std::int64_t step) {
    if (!count_) return 0;
    const std::uint64_t turn = count_->load(std::memory_order_relaxed) + step;
    count_->store(turn, std::memory_order_relaxed);
    return turn;
  }

  std::uint64_t key() const { return key_; }

 private:
  std::uint64_t key_;
  std::atomic<std::uint64_t>* count_ = nullptr;
};

// What a rank says of itself on one communicator; see desync.h. It is all zero until then.
struct CommState {
  std::uint64_t has_failed : 1, is_recovering : 1;
  // These counts wrap around.
  std::uint64_t lapses : 15, confirmed_lapses : 15;
  std::uint64_t position : 32;  // the collectives that it had finished when it said so
  std::uint32_t lost;           // a digest of the collectives that it has left out
  std::uint32_t balance;        // of its messages; the ranks' add up to zero if none is on its way
};

// `identity` is odd. Only a rank's last hundred or so are kept.
void post(std::uint64_t identity, CommState comm_state);
// The reason for a rank's latest failure, so that those whom it stops can tell it too.
void post_reason(std::uint64_t identity, std::string_view reason);
std::string reason_of(int world_rank, std::uint64_t identity);  // empty if it is not known
// Counts the postings on this node, so that a call need look at them only when there is news.
inline std::atomic<std::uint64_t>* postings = new std::atomic<std::uint64_t>(0);

// About one communicator.
struct Question {
  std::uint64_t identity, sequence_key;
  bool operator==(const Question&) const = default;
};

struct Report {
  Stage stage;
  std::uint64_t turn;  // the last one entered, or the largest number if they are not counted
  CommState comm_state;
};

Report own_report(Question question);
// Nothing for a rank on another node; remote_status.h can ask that.
std::optional<Report> report_on(int world_rank, Question question);
bool has_died(int world_rank);

}  // namespace mpijax::status_table

// A table in shared memory in which each rank of a node publishes its state. A rank can read there,
// without communicating and on any transport, which local ranks are alive, how many collectives
// each has entered, and which are out of step.
//
// Each rank writes its own entry. Readers never wait for a writer, because the writer may be dead.
//
// A communicator's *identity* is a number that names the communicator on all its ranks. A *key* is
// a hash of a set of ranks. A rank *skips* a call if it continues without having made the call,
// after a timeout or an error; desync.h has the details.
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

// Creates the table. Collective over `node`, whose members have the given world ranks. Returns
// false if the ranks cannot share memory. There is no table then, nor on a node with a single rank.
bool open(Group node, std::vector<int> world_ranks);

// Returns the world ranks on this node, or an empty list if there is no table. A local rank is an
// index into this list.
std::span<const int> local_ranks();
std::optional<int> local_rank_of(int world_rank);
// Returns this process's local rank. The table must exist.
int own_local_rank();

// Each rank has this many bytes of initially zeroed memory for the use of deadlock.cc.
inline constexpr std::size_t kDeadlockStateBytes = 4096;
std::byte* deadlock_state_of(std::size_t local_rank);

// How far a rank has got in shutting down.
enum class Stage {
  kRunning,
  kHandlingError,  // The rank has had a Ctrl-C or a failed call, and may be saving its work.
  kShuttingDown,   // Python is joining its threads or running its exit handlers.
  kNoMoreCalls,    // The rank will make no more calls.
  kFinished,       // The rank has shut down, so aborting it loses nothing.
};

// Moves this rank to `stage`, unless it is already further. Safe to call from a signal handler.
void advance(Stage stage);
// Moves this rank from kHandlingError back to kRunning, after the program has recovered.
void clear_error_stage();
Stage own_stage();

// Returns whether any live local rank is past kRunning but has not reached kFinished.
bool any_local_rank_is_exiting();

// Publishes the exit status with which this rank has failed.
void publish_exit_status(int status);
// Returns the highest exit status that a local rank has published, or 0.
int worst_status();

// Counts the collectives that this rank enters with one set of ranks. Communicators with the same
// ranks share a counter, because all ranks must order their calls on those communicators in the
// same way anyway to avoid a deadlock. If the table cannot grow, the number stays 0.
class SequenceNumber {
 public:
  explicit SequenceNumber(std::span<const int> world_ranks);

  // Counts one more collective, and returns its sequence number.
  std::uint64_t enter() { return add(1); }
  // Undoes enter().
  void undo_enter() { add(-1); }
  std::uint64_t add(std::int64_t step) {
    if (!count_) return 0;
    const std::uint64_t number = count_->load(std::memory_order_relaxed) + step;
    count_->store(number, std::memory_order_relaxed);
    return number;
  }

  std::uint64_t key() const { return key_; }

 private:
  std::uint64_t key_;
  std::atomic<std::uint64_t>* count_ = nullptr;
};

// The state that a rank publishes for one communicator; see desync.h. All fields are zero until the
// rank first publishes the state.
struct CommState {
  std::uint64_t has_failed : 1, is_recovering : 1;
  // How often the rank has skipped calls, and how many of those skips it has confirmed with the
  // other ranks. These counters and `position` wrap around.
  std::uint64_t skips : 15, confirmed_skips : 15;
  // The number of collectives that the rank had finished when it published this state.
  std::uint64_t position : 32;
  // A hash of the collectives that the rank has skipped.
  std::uint32_t skipped_digest;
  // The weighted number of messages sent minus messages received. The balances of all ranks add up
  // to zero if no message is in flight.
  std::uint32_t message_balance;
};

// Publishes this rank's state for a communicator. `identity` must be odd, because 0 marks a free
// slot. The table grows to keep every state, and overwrites one only if it is out of memory.
void publish(std::uint64_t identity, CommState comm_state);
// Publishes the reason for this rank's latest failure, so that ranks that fail as a result can
// quote the reason.
void publish_reason(std::uint64_t identity, std::string_view reason);
// Returns the reason that a local rank has published for a communicator, or "" if none is known.
std::string reason_of(int world_rank, std::uint64_t identity);
// Counts the calls of publish() on this node, so that a call needs to read the other ranks' states
// only after a change.
inline std::atomic<std::uint64_t>* update_count = new std::atomic<std::uint64_t>(0);

// Identifies the communicator for which a Report is requested.
struct Query {
  std::uint64_t identity, sequence_key;
  bool operator==(const Query&) const = default;
};

// The status of one rank with respect to one communicator.
struct Report {
  Stage stage;
  // The sequence number of the last collective that the rank entered with the communicator's ranks.
  // It is UINT64_MAX if it is unknown, because the table had no memory left for the counter.
  std::uint64_t sequence_number;
  CommState comm_state;
};

Report own_report(Query query);
// Returns the status of a local rank, or nothing for a rank on another node. remote_status.h can
// fetch the status of such a rank.
std::optional<Report> report_on(int world_rank, Query query);
// Returns whether a local rank's process has ended before reaching Stage::kNoMoreCalls.
bool has_died(int world_rank);

}  // namespace mpijax::status_table

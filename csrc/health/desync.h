// Detects ranks whose calls on a communicator have diverged, so that a call is never matched with a
// different call of another rank.
//
// A rank can get out of step in two ways:
// - A call fails part of the way through. The rank then makes no more calls on the communicator.
// - The rank skips calls, because its program failed or its arguments were rejected. If all ranks
//   skip the same calls at the same point, they are still in step. A rank that has skipped calls
//   therefore waits before its next call until it has confirmed that the other ranks did the same.
//
// A rank publishes both events in the status table. The other ranks check the table when they enter
// a collective, and their watchdogs check it while they wait.
#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <optional>
#include <span>
#include <string>

#include "health/status_table.h"

namespace mpijax {

// Tracks whether this rank is in step with the other members of one communicator.
//
// The thread that makes calls uses before_call() at the start of every call, and enter_collective()
// at the start of every collective. The watchdog thread may concurrently use ask(), report_on(),
// desync_reason() and is_recovering(). A `rank` argument is a rank in the communicator.
class DesyncDetector {
 public:
  // `identity` is the same on all members. It distinguishes communicators that have the same
  // members, unless `is_provisional`. The caller keeps `world_ranks` alive.
  DesyncDetector(std::uint64_t identity, bool is_provisional, std::span<const int> world_ranks,
                 int rank)
      : sequence(world_ranks),
        world_ranks_(world_ranks),
        rank_(rank),
        family_(identity),
        is_provisional_(is_provisional),
        identity_(identity | 1) {}

  status_table::SequenceNumber sequence;

  // If this rank has skipped calls, waits until the other members have skipped the same calls.
  // Throws if they have not.
  void before_call() {
    if (is_provisional_) take_number();
    if (has_unconfirmed_skip()) confirm_skip();
  }
  // Counts a collective and returns its sequence number. Throws if a local member is out of step
  // and will not make the call.
  std::uint64_t enter_collective() {
    if (updates_seen_ != status_table::update_count->load(std::memory_order_relaxed))
      check_members();
    position_.store(position_.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
    return sequence.enter();
  }
  // Counts a sent message. Throws if the receiver is a local rank on which a call has failed.
  void before_sending_to(int rank);
  void count_receive() { message_balance_ -= weight_of(rank_); }

  // Returns the number of collectives since the last restart.
  std::uint64_t position() const { return position_.load(std::memory_order_relaxed); }

  // Returns the number by which the members find each other's state for this communicator.
  std::uint64_t identity() const { return identity_; }
  // A borrowed mpi4py communicator is registered without communication, perhaps in a different
  // order on each rank. Its identity is provisional at first: the communicators that were given the
  // same identity form a family, and are numbered in the order of their first calls. That order is
  // the same on all ranks for collectives, but need not be for messages.
  bool is_provisional() const { return is_provisional_; }
  // Replaces a provisional identity by a final identity. Collective over `comm`, which has the
  // communicator's ranks.
  void agree_on_identity(mpi::Handle comm);

  // Undoes enter_collective(), after this rank has failed to do its part of the collective.
  void undo_enter();
  // Publishes that this rank has skipped calls. `digest` is a hash of the skipped collectives, and
  // `skips_messages` tells whether any sends or receives were skipped.
  void skip_calls(std::uint32_t digest, bool skips_messages);
  // Publishes that a call has failed with the message `reason`. If the call failed because another
  // rank had failed, the other ranks are told that rank's reason instead, as the root cause.
  void fail(std::string reason);
  bool has_failed() const { return !failure_.empty(); }
  bool needs_recovery() const { return has_failed() || has_unconfirmed_skip(); }
  const std::string& failure() const { return failure_; }

  // Publishes whether this rank is in mpijax.recover(). While it is, members that wait for this
  // rank in any other call raise.
  void set_recovering(bool is_recovering);
  bool is_recovering() const { return is_recovering_; }
  void wait_until_all_recover();
  // Resets the detector after a recovery. All members must call this function, outside any other
  // call, with the highest of their sequence numbers.
  void restart(std::uint64_t sequence_number);

  // Requests the status of a member on another node. The reply arrives later, in report_on().
  void ask(int rank) const;
  // Returns the status of a member, or nothing if the member is on another node and has not
  // replied.
  std::optional<status_table::Report> report_on(int rank) const;
  // Returns why a member in state `theirs` will not make the call in progress, or nothing if the
  // member may still make the call.
  std::optional<std::string> desync_reason(int rank, status_table::CommState theirs,
                                           bool is_collective) const;

 private:
  // Why another member is out of step.
  struct Desync {
    std::string message;
    std::string root_cause;  // The original failure that `message` quotes, or empty.
  };

  status_table::Query query() const { return {identity_, sequence.key()}; }
  bool has_unconfirmed_skip() const {
    return skips_.load(std::memory_order_relaxed) != confirmed_skips_;
  }
  // Returns the amount by which a message to `rank` changes the message balance. Each receiver has
  // a different weight, so that a surplus at one receiver does not cancel a deficit at another.
  static std::uint32_t weight_of(int rank) {
    return static_cast<std::uint32_t>((rank + 1ull) * (rank + 0x9e3779b9ull) * 0xbf58476d1ce4e5b9 >>
                                      32) |
           1;
  }
  void take_number();
  void publish() const;
  void check_members();
  void confirm_skip();
  template <class IsReady>
  void wait_for_each(IsReady is_ready);
  std::optional<Desync> desync_of(int rank, status_table::CommState theirs) const;
  [[noreturn]] void throw_desync(const Desync& desync) const;
  void remember_root_cause(const Desync& desync, std::uint64_t last_serial) const;

  std::span<const int> world_ranks_;
  int rank_;
  std::uint64_t family_;
  bool is_provisional_;
  // The provisional number within the family, or 0 if the communicator has no number yet.
  std::int64_t number_ = 0;
  // status_table::CommState explains the counters that are published.
  std::atomic<std::uint64_t> identity_, position_{0}, skips_{0};
  std::atomic<bool> is_recovering_{false};
  std::uint64_t updates_seen_ = 0, confirmed_skips_ = 0;
  std::uint32_t skipped_digest_ = 0, message_balance_ = 0;
  // Whether the skipped calls that are not yet confirmed include sends or receives.
  bool has_skipped_messages_ = false;
  std::string failure_;

  // Another rank's failure that is about to fail a call of this rank, kept for fail(). The root
  // cause applies to calls whose journal serial number is at most `last_serial`. The watchdog
  // thread writes it too, hence the mutex.
  struct RootCause {
    std::string reason;
    std::uint64_t last_serial = 0;

    bool applies_to(std::uint64_t serial) const { return !reason.empty() && serial <= last_serial; }
  };
  mutable std::mutex root_cause_mutex_;
  mutable RootCause root_cause_;
};

}  // namespace mpijax

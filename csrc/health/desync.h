// Keeps a call on one communicator from ever meeting the call of another step.
//
// A rank can fall out of step in two ways. A call of its own fails half way, after which it makes
// no more. Or it lapses: a call is never made, since its program failed or its arguments were
// refused. If all ranks have lapsed alike, at the same point, they are still in step, so a rank
// that has lapsed waits until it knows that before its next call.
//
// Either is posted for the others, who look when they enter a collective and while they wait.
#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "health/status_table.h"

namespace mpijax {

class DesyncDetector {
 public:
  // `identity` is the same on all members, and tells communicators of the same ranks apart.
  DesyncDetector(std::uint64_t identity, std::span<const int> world_ranks, int rank)
      : sequence(world_ranks), world_ranks_(world_ranks), rank_(rank), identity_(identity | 1) {}

  status_table::SequenceNumber sequence;

  // These throw if a member is out of step.
  void before_call() {
    if (has_unconfirmed_lapse()) confirm_lapse();
  }
  std::uint64_t enter_collective() {
    if (postings_seen_ != status_table::postings->load(std::memory_order_relaxed)) read_postings();
    position_.store(position_.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
    return sequence.enter();
  }
  void before_sending_to(int rank);
  void count_receive() { balance_ -= weight_of(rank_); }

  // This rank's part of the collective that it entered is not done.
  void take_back();
  // `lost` is a digest of the collectives that are left out.
  void skip_calls(std::uint32_t lost, bool loses_messages);
  void fail(std::string reason);
  bool has_failed() const { return !failure_.empty(); }
  bool needs_recovery() const { return has_failed() || has_unconfirmed_lapse(); }
  const std::string& failure() const { return failure_; }

  // While it is set, members that wait for this rank give up.
  void set_recovering(bool is_recovering);
  bool is_recovering() const { return is_recovering_; }
  void wait_until_all_recover();
  // On all members, none of which is in a call. `turn` is the highest of theirs.
  void restart(std::uint64_t turn);

  // For the watchdog too. A rank on another node must be asked first, and answers later.
  void ask(int rank) const;
  std::optional<status_table::Report> report_on(int rank) const;
  // Why that rank will not make the call in progress, or nothing if it may.
  std::optional<std::string> desync_reason(int rank, status_table::CommState theirs,
                                           bool is_collective) const;

 private:
  status_table::Question question() const { return {identity_, sequence.key()}; }
  bool has_unconfirmed_lapse() const {
    return lapses_.load(std::memory_order_relaxed) != confirmed_lapses_;
  }
  // Each receiver's messages weigh differently, so that a surplus and a lack do not cancel.
  static std::uint32_t weight_of(int rank) {
    return static_cast<std::uint32_t>((rank + 1ull) * (rank + 0x9e3779b9ull) * 0xbf58476d1ce4e5b9 >>
                                      32) |
           1;
  }
  void post() const;
  void read_postings();
  void confirm_lapse();
  template <class IsReady>
  void wait_for_each(IsReady is_ready);
  std::optional<std::string> trouble_of(int rank, status_table::CommState theirs) const;

  std::span<const int> world_ranks_;
  int rank_;
  std::atomic<std::uint64_t> identity_, position_{0}, lapses_{0};
  std::atomic<bool> is_recovering_{false};
  std::uint64_t postings_seen_ = 0, confirmed_lapses_ = 0;
  std::uint32_t lost_ = 0, balance_ = 0;
  bool has_lost_messages_ = false;  // in a lapse that is not yet confirmed
  std::string failure_;
};

}  // namespace mpijax

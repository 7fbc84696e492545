// Implements DesyncDetector: publishes this rank's state, and compares it with the states of the
// other members.
#include "health/desync.h"

#include <map>
#include <numeric>
#include <vector>

#include "base/error.h"
#include "base/hash.h"
#include "health/remote_status.h"
#include "journal/journal.h"
#include "journal/wait.h"
#include "mpi/api.h"

namespace mpijax {
namespace {

using status_table::CommState;

// Returns how far `count` is ahead of `other`, or a negative number if it is behind. Only the
// lowest kBits bits are compared, because the published counters wrap around.
template <int kBits>
std::int64_t lead(std::uint64_t count, std::uint64_t other) {
  return static_cast<std::int64_t>((count - other) << (64 - kBits)) >> (64 - kBits);
}
constexpr auto lead_in_skips = lead<15>, lead_in_position = lead<32>;

std::string out_of_step(int rank, std::string_view what_happened) {
  return text("out of step: rank ", rank, ' ', what_happened,
              ", so this call could be matched with the wrong call. To continue, call "
              "mpijax.recover() on all ranks.");
}

// How many numbers this rank has given out within a family of provisional identities. The
// temporary numbers last for one recovery.
struct Numbers {
  std::int64_t permanent = 0, temporary = 0;
};
// The table is never destroyed, because exit handlers may still communicate.
auto& families = *new std::map<std::uint64_t, Numbers>;

}  // namespace

void DesyncDetector::take_number() {
  if (number_ != 0) return;
  number_ = ++families[family_].permanent;
  identity_ = combine_hashes(family_, number_) | 1;
}

void DesyncDetector::agree_on_identity(mpi::Handle comm) {
  // Take a number that no member has used. The members then also continue from the same number.
  std::int64_t& last = families[family_].permanent;
  std::int64_t highest[] = {std::max(last, number_)};
  mpi::maximise(comm, highest);
  last = highest[0] + 1;
  identity_ = combine_hashes(~family_, last) | 1;
  is_provisional_ = false;
}

void DesyncDetector::publish() const {
  status_table::publish(identity_, {has_failed(), is_recovering_, skips_, confirmed_skips_,
                                    position_, skipped_digest_, message_balance_});
}

void DesyncDetector::undo_enter() {
  --position_;
  sequence.undo_enter();
}

void DesyncDetector::skip_calls(std::uint32_t digest, bool skips_messages) {
  if (is_provisional_) take_number();
  skipped_digest_ = 31 * skipped_digest_ + digest;
  has_skipped_messages_ |= skips_messages;
  ++skips_;
  publish();
}

void DesyncDetector::fail(std::string reason) {
  failure_ = std::move(reason);
  {
    // Publish only the root cause, so that messages do not nest as a failure spreads between ranks.
    const std::lock_guard lock(root_cause_mutex_);
    const bool has_root_cause = root_cause_.applies_to(journal::state.serial);
    status_table::publish_reason(identity_, has_root_cause ? root_cause_.reason : failure_);
  }
  status_table::advance(status_table::Stage::kHandlingError);
  publish();
}

void DesyncDetector::set_recovering(bool is_recovering) {
  // Other members may be waiting in their first call on this communicator. They notice the recovery
  // only if the communicator has a number here too.
  if (is_recovering && is_provisional_ && number_ == 0) {
    Numbers& numbers = families[family_];
    number_ = numbers.permanent + ++numbers.temporary;
    identity_ = combine_hashes(family_, number_) | 1;
  }
  if (is_recovering_.exchange(is_recovering) != is_recovering) publish();
  if (is_recovering) return;
  // Give the number up, because another member may have published a failure under that number.
  if (!needs_recovery()) number_ = 0;
  if (const auto family = families.find(family_); family != families.end())
    family->second.temporary = 0;
}

void DesyncDetector::restart(std::uint64_t sequence_number) {
  // Switch to a new identity. The published state stays under the old identity, for members that
  // have not read it yet.
  identity_ = (identity_ * 0x9e3779b97f4a7c15 + 2) | 1;
  position_ = skips_ = confirmed_skips_ = 0;
  skipped_digest_ = message_balance_ = 0;
  is_recovering_ = has_skipped_messages_ = false;
  failure_.clear();
  sequence.add(static_cast<std::int64_t>(sequence_number - sequence.add(0)));
  const std::lock_guard lock(root_cause_mutex_);
  root_cause_ = {};
}

void DesyncDetector::ask(int rank) const { remote_status::ask(world_ranks_[rank], query()); }

std::optional<status_table::Report> DesyncDetector::report_on(int rank) const {
  const auto report = status_table::report_on(world_ranks_[rank], query());
  return report ? report : remote_status::reply_from(world_ranks_[rank], query());
}

// Returns why a member in state `theirs` is out of step, or nothing if the member is in step.
std::optional<DesyncDetector::Desync> DesyncDetector::desync_of(int rank, CommState theirs) const {
  if (theirs.has_failed) {
    const std::string reason = status_table::reason_of(world_ranks_[rank], identity_);
    std::string message = out_of_step(rank, "has failed in a call");
    if (!reason.empty()) message += " That failure was: " + reason;
    return Desync{message, reason};
  }
  if (theirs.is_recovering)
    return Desync{out_of_step(rank, "has already entered mpijax.recover()"), {}};
  if (lead_in_skips(theirs.skips, skips_) <= 0) return {};
  return Desync{out_of_step(rank, "has left out a call after an error that this rank did not have"),
                {}};
}

// Keeps the first root cause that is found for a call, because the error quotes the first member
// that is out of step.
void DesyncDetector::remember_root_cause(const Desync& desync, std::uint64_t last_serial) const {
  const std::lock_guard lock(root_cause_mutex_);
  if (!root_cause_.applies_to(journal::state.serial))
    root_cause_ = {desync.root_cause, last_serial};
}

void DesyncDetector::throw_desync(const Desync& desync) const {
  remember_root_cause(desync, journal::state.serial);
  throw Error(desync.message);
}

std::optional<std::string> DesyncDetector::desync_reason(int rank, CommState theirs,
                                                         bool is_collective) const {
  // A member that got out of step only after it had finished this collective does not block it.
  if (is_recovering_ || (is_collective && lead_in_position(theirs.position, position_) >= 0))
    return {};
  const auto desync = desync_of(rank, theirs);
  if (!desync) return {};
  // A message may still arrive, so its root cause expires with the call. A collective can never
  // finish, and on a GPU stream its failure is raised only by a later call.
  remember_root_cause(*desync, is_collective ? UINT64_MAX : journal::state.serial.load());
  return desync->message;
}

// Throws if a local member got out of step before the collective that this rank is entering.
void DesyncDetector::check_members() {
  std::uint64_t updates = *status_table::update_count;
  for (int rank = 0; rank < std::ssize(world_ranks_); ++rank) {
    const auto report = status_table::report_on(world_ranks_[rank], query());
    const auto desync = report ? desync_of(rank, report->comm_state) : std::nullopt;
    if (!desync) continue;
    if (lead_in_position(report->comm_state.position, position_) <= 0) throw_desync(*desync);
    // The member got out of step at a later collective, so check again at the next collective.
    updates = updates_seen_;
  }
  updates_seen_ = updates;
}

void DesyncDetector::before_sending_to(int rank) {
  message_balance_ += weight_of(rank);
  if (updates_seen_ == status_table::update_count->load(std::memory_order_relaxed)) return;
  const auto report = status_table::report_on(world_ranks_[rank], query());
  if (report && report->comm_state.has_failed) throw_desync(*desync_of(rank, report->comm_state));
}

// Waits until is_ready(rank, state) has returned true for every other member. Members whose state
// cannot be obtained are not waited for.
template <class IsReady>
void DesyncDetector::wait_for_each(IsReady is_ready) {
  std::vector<int> awaited(world_ranks_.size());
  std::iota(awaited.begin(), awaited.end(), 0);
  for (Wait wait(Wait::kForMemory);; wait.pause()) {
    std::erase_if(awaited, [&](int rank) {
      if (rank == rank_ || world_ranks_[rank] < 0) return true;
      const auto report = report_on(rank);
      if (report ? is_ready(rank, report->comm_state) : !remote_status::is_open()) return true;
      ask(rank);
      return false;
    });
    if (awaited.empty()) return journal::await(journal::kAllRanks);
    journal::await(awaited[0]);
  }
}

// Waits until every member has skipped calls too, and throws unless they skipped the same calls at
// the same position.
void DesyncDetector::confirm_skip() {
  std::uint32_t balance = message_balance_;
  std::size_t counted = 1;
  wait_for_each([&](int rank, CommState theirs) {
    // A member that has already confirmed this skip has compared all members.
    if (lead_in_skips(theirs.confirmed_skips, skips_) >= 0) return true;
    const std::int64_t lead = lead_in_skips(theirs.skips, skips_);
    if (lead < 0 && !theirs.has_failed && !theirs.is_recovering) return false;
    // The member has made no call since it published its state, so its position tells where it
    // skipped calls.
    if (lead < 0 || lead_in_position(theirs.position, position_) != 0 ||
        (lead == 0 && theirs.skipped_digest != skipped_digest_))
      throw Error(
          out_of_step(rank, "did not skip the same calls that this rank skipped after an error"));
    balance += theirs.message_balance;
    ++counted;
    return true;
  });
  // The balances add up to zero if every message that was sent has a receive. Otherwise a message
  // could be matched with a later receive than the intended one.
  if (has_skipped_messages_ && counted == world_ranks_.size() && balance != 0)
    throw Error(out_of_step(
        rank_,
        "has skipped sends or receives after an error, while other messages are still in flight"));
  confirmed_skips_ = skips_;
  has_skipped_messages_ = false;
}

void DesyncDetector::wait_until_all_recover() {
  // A member may have given this communicator another number, and would never be seen.
  if (is_provisional_) return;
  wait_for_each([](int, CommState theirs) -> bool { return theirs.is_recovering; });
}

}  // namespace mpijax

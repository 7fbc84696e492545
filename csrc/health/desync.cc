#include "health/desync.h"

#include <numeric>
#include <vector>

#include "base/error.h"
#include "health/remote_status.h"
#include "journal/journal.h"
#include "journal/wait.h"

namespace mpijax {
namespace {

using status_table::CommState;

// How far one count is ahead of another, if only their lowest bits are known.
template <int kBits>
std::int64_t lead(std::uint64_t count, std::uint64_t other) {
  return static_cast<std::int64_t>((count - other) << (64 - kBits)) >> (64 - kBits);
}
constexpr auto lead_in_lapses = lead<15>, lead_in_position = lead<32>;

constexpr std::string_view kBecause = " That failure was: ";

std::string out_of_step(int rank, std::string_view deed) {
  return text("out of step: rank ", rank, ' ', deed,
              ", so this call could meet another step's. To go on, call mpijax.recover() on all "
              "ranks.");
}

}  // namespace

void DesyncDetector::post() const {
  status_table::post(identity_, {has_failed(), is_recovering_, lapses_, confirmed_lapses_,
                                 position_, lost_, balance_});
}

void DesyncDetector::take_back() {
  --position_;
  sequence.take_back();
}

void DesyncDetector::skip_calls(std::uint32_t lost, bool loses_messages) {
  lost_ = 31 * lost_ + lost;
  has_lost_messages_ |= loses_messages;
  ++lapses_;
  post();
}

void DesyncDetector::fail(std::string reason) {
  failure_ = std::move(reason);
  const std::size_t quoted = failure_.rfind(kBecause);
  status_table::post_reason(
      identity_, failure_.substr(quoted == std::string::npos ? 0 : quoted + kBecause.size()));
  status_table::advance(status_table::Stage::kAlarmed);
  post();
}

void DesyncDetector::set_recovering(bool is_recovering) {
  if (is_recovering_.exchange(is_recovering) != is_recovering) post();
}

void DesyncDetector::restart(std::uint64_t turn) {
  // What was posted stays under the old identity, for members that have yet to read it.
  identity_ = (identity_ * 0x9e3779b97f4a7c15 + 2) | 1;
  position_ = lapses_ = confirmed_lapses_ = 0;
  lost_ = balance_ = 0;
  is_recovering_ = has_lost_messages_ = false;
  failure_.clear();
  sequence.add(static_cast<std::int64_t>(turn - sequence.add(0)));
}

void DesyncDetector::ask(int rank) const { remote_status::ask(world_ranks_[rank], question()); }

std::optional<status_table::Report> DesyncDetector::report_on(int rank) const {
  const auto report = status_table::report_on(world_ranks_[rank], question());
  return report ? report : remote_status::answer_of(world_ranks_[rank], question());
}

std::optional<std::string> DesyncDetector::trouble_of(int rank, CommState theirs) const {
  if (theirs.has_failed) {
    const std::string reason = status_table::reason_of(world_ranks_[rank], identity_);
    return text(out_of_step(rank, "has given up a call"), reason.empty() ? "" : kBecause, reason);
  }
  if (theirs.is_recovering) return out_of_step(rank, "has gone on to mpijax.recover()");
  if (lead_in_lapses(theirs.lapses, lapses_) <= 0) return {};
  return out_of_step(rank, "has left out a call after an error that this rank did not have");
}

std::optional<std::string> DesyncDetector::desync_reason(int rank, CommState theirs,
                                                         bool is_collective) const {
  if (is_recovering_ || (is_collective && lead_in_position(theirs.position, position_) >= 0))
    return {};
  return trouble_of(rank, theirs);
}

void DesyncDetector::read_postings() {
  std::uint64_t postings = *status_table::postings;
  for (int rank = 0; rank < std::ssize(world_ranks_); ++rank) {
    const auto report = status_table::report_on(world_ranks_[rank], question());
    const auto trouble = report ? trouble_of(rank, report->comm_state) : std::nullopt;
    if (!trouble) continue;
    if (lead_in_position(report->comm_state.position, position_) <= 0) throw Error(*trouble);
    postings = postings_seen_;  // it got further than this rank, so the next call looks again
  }
  postings_seen_ = postings;
}

void DesyncDetector::before_sending_to(int rank) {
  balance_ += weight_of(rank);
  if (postings_seen_ == status_table::postings->load(std::memory_order_relaxed)) return;
  const auto report = status_table::report_on(world_ranks_[rank], question());
  if (report && report->comm_state.has_failed) throw Error(*trouble_of(rank, report->comm_state));
}

// Members that cannot be asked are left out.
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

void DesyncDetector::confirm_lapse() {
  std::uint32_t balance = balance_;
  std::size_t counted = 1;
  wait_for_each([&](int rank, CommState theirs) {
    if (lead_in_lapses(theirs.confirmed_lapses, lapses_) >= 0) return true;
    const std::int64_t lead = lead_in_lapses(theirs.lapses, lapses_);
    if (lead < 0 && !theirs.has_failed && !theirs.is_recovering) return false;
    // It has made no call since, so its position says where it left calls out.
    if (lead < 0 || lead_in_position(theirs.position, position_) != 0 ||
        (lead == 0 && theirs.lost != lost_))
      throw Error(out_of_step(rank, "did not leave out the calls that an error here has cost"));
    balance += theirs.balance;
    ++counted;
    return true;
  });
  if (has_lost_messages_ && counted == world_ranks_.size() && balance != 0)
    throw Error(
        out_of_step(rank_, "has left out messages after an error, while others are on their way"));
  confirmed_lapses_ = lapses_;
  has_lost_messages_ = false;
}

void DesyncDetector::wait_until_all_recover() {
  wait_for_each([](int, CommState theirs) -> bool { return theirs.is_recovering; });
}

}  // namespace mpijax

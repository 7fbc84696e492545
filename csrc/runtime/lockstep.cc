#include "runtime/lockstep.h"

#include <numeric>
#include <vector>

#include "base/error.h"
#include "journal/journal.h"
#include "journal/wait.h"
#include "runtime/inquiry.h"

namespace mpijax {
namespace {

using presence::Standing;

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

void Lockstep::post() const {
  presence::post(identity_, {has_failed(), is_recovering_, lapses_, confirmed_lapses_, position_,
                             lost_, balance_});
}

void Lockstep::take_back() {
  --position_;
  turns.take_back();
}

void Lockstep::lapse(std::uint32_t lost, bool loses_messages) {
  lost_ = 31 * lost_ + lost;
  has_lost_messages_ |= loses_messages;
  ++lapses_;
  post();
}

void Lockstep::fail(std::string reason) {
  failure_ = std::move(reason);
  const std::size_t quoted = failure_.rfind(kBecause);
  presence::post_reason(
      identity_, failure_.substr(quoted == std::string::npos ? 0 : quoted + kBecause.size()));
  presence::advance(presence::Stage::kAlarmed);
  post();
}

void Lockstep::set_recovering(bool is_recovering) {
  if (is_recovering_.exchange(is_recovering) != is_recovering) post();
}

void Lockstep::restart(std::uint64_t turn) {
  // What was posted stays under the old identity, for members that have yet to read it.
  identity_ = (identity_ * 0x9e3779b97f4a7c15 + 2) | 1;
  position_ = lapses_ = confirmed_lapses_ = 0;
  lost_ = balance_ = 0;
  is_recovering_ = has_lost_messages_ = false;
  failure_.clear();
  turns.add(static_cast<std::int64_t>(turn - turns.add(0)));
}

void Lockstep::ask(int rank) const { inquiry::ask(world_ranks_[rank], question()); }

std::optional<presence::Report> Lockstep::report_on(int rank) const {
  const auto report = presence::report_on(world_ranks_[rank], question());
  return report ? report : inquiry::answer_of(world_ranks_[rank], question());
}

std::optional<std::string> Lockstep::trouble_of(int rank, Standing theirs) const {
  if (theirs.has_failed) {
    const std::string reason = presence::reason_of(world_ranks_[rank], identity_);
    return text(out_of_step(rank, "has given up a call"), reason.empty() ? "" : kBecause, reason);
  }
  if (theirs.is_recovering) return out_of_step(rank, "has gone on to mpijax.recover()");
  if (lead_in_lapses(theirs.lapses, lapses_) <= 0) return {};
  return out_of_step(rank, "has left out a call after an error that this rank did not have");
}

std::optional<std::string> Lockstep::excuse(int rank, Standing theirs, bool is_collective) const {
  if (is_recovering_ || (is_collective && lead_in_position(theirs.position, position_) >= 0))
    return {};
  return trouble_of(rank, theirs);
}

void Lockstep::read_postings() {
  std::uint64_t postings = *presence::postings;
  for (int rank = 0; rank < std::ssize(world_ranks_); ++rank) {
    const auto report = presence::report_on(world_ranks_[rank], question());
    const auto trouble = report ? trouble_of(rank, report->standing) : std::nullopt;
    if (!trouble) continue;
    if (lead_in_position(report->standing.position, position_) <= 0) throw Error(*trouble);
    postings = postings_seen_;  // it got further than this rank, so the next call looks again
  }
  postings_seen_ = postings;
}

void Lockstep::before_sending_to(int rank) {
  balance_ += weight_of(rank);
  if (postings_seen_ == presence::postings->load(std::memory_order_relaxed)) return;
  const auto report = presence::report_on(world_ranks_[rank], question());
  if (report && report->standing.has_failed) throw Error(*trouble_of(rank, report->standing));
}

// Members that cannot be asked are left out.
template <class IsReady>
void Lockstep::wait_for_each(IsReady is_ready) {
  std::vector<int> awaited(world_ranks_.size());
  std::iota(awaited.begin(), awaited.end(), 0);
  for (Wait wait(Wait::kForMemory);; wait.pause()) {
    std::erase_if(awaited, [&](int rank) {
      if (rank == rank_ || world_ranks_[rank] < 0) return true;
      const auto report = report_on(rank);
      if (report ? is_ready(rank, report->standing) : !inquiry::is_open()) return true;
      ask(rank);
      return false;
    });
    if (awaited.empty()) return journal::await(journal::kAllRanks);
    journal::await(awaited[0]);
  }
}

void Lockstep::confirm_lapse() {
  std::uint32_t balance = balance_;
  std::size_t counted = 1;
  wait_for_each([&](int rank, Standing theirs) {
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

void Lockstep::wait_until_all_recover() {
  wait_for_each([](int, Standing theirs) -> bool { return theirs.is_recovering; });
}

}  // namespace mpijax

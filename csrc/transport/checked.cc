// The wrapper that detects ranks making different calls, for transports that do not detect that
// themselves.
#include <algorithm>
#include <array>
#include <thread>

#include "base/buffer.h"
#include "journal/mismatch.h"
#include "journal/wait.h"
#include "mpi/pending.h"
#include "mpi/traffic.h"
#include "transport/transports.h"
#include "transport/wrapper.h"

namespace mpijax {
namespace {

// A non-blocking check that all ranks have the same call signature. One maximum over the signature
// and its complement yields both the largest and the smallest signature. A third number tells
// whether any rank's call is non-blocking.
class Comparison {
 public:
  Comparison(std::uint64_t signature, bool is_started, mpi::Handle comm) {
    const auto number = static_cast<std::int64_t>(signature);
    *extremes_ = {number, ~number, is_started};
    mpi::Iallreduce(mpi::constants.in_place, extremes_->data(), 3, mpi::constants.int64,
                    mpi::constants.max, comm, pending_.add());
  }
  Comparison(Comparison&&) = default;
  // MPI cannot cancel a collective and may still write to its buffer, so an unfinished comparison
  // leaks the buffer on purpose.
  ~Comparison() {
    if (!is_done_) static_cast<void>(extremes_.release());
  }

  bool test() { return is_done_ = pending_.test(); }
  bool calls_differ() const { return (*extremes_)[0] != ~(*extremes_)[1]; }
  bool has_started_call() const { return (*extremes_)[2]; }

 private:
  using Extremes = std::array<std::int64_t, 3>;
  std::unique_ptr<Extremes> extremes_ = std::make_unique<Extremes>();
  mpi::Pending pending_;
  bool is_done_ = false;
};

// A started collective that finishes only after the comparison of the calls has succeeded.
class CheckedWork : public Work {
 public:
  CheckedWork(Transport& inner, const Collective& c, std::uint64_t signature, mpi::Handle comm)
      : call_(*c.call), comparison_(signature, true, comm), work_(inner.start(c)) {}

  // Tests the comparison first, because after a mismatch the collective may never finish.
  bool test() override {
    if (!comparison_.test()) return false;
    if (comparison_.calls_differ()) {
      throw Error(
          "mismatch: the ranks started different calls, or differed in an earlier call. This rank "
          "started ",
          call_.what, " at ", call_.site,
          ". All ranks must make the same calls in the same order.");
    }
    return work_->test();
  }

 private:
  const Call& call_;
  Comparison comparison_;
  WorkPtr work_;
};

class Checked : public Wrapper {
 public:
  Checked(TransportPtr inner, Group group) : Wrapper(std::move(inner)), group_(group) {}

  void run(const Collective& c) override {
    Comparison comparison(c.call->signature, false, group_.comm);
    ++group_.traffic->comparisons;
    try {
      // Poll here instead of blocking inside MPI, so that the watchdog can stop the call.
      for (Wait wait(Wait::kForMessage); !comparison.test();) wait.pause();
    } catch (...) {
      group_.traffic->test_comparison =
          [kept = std::make_shared<Comparison>(std::move(comparison))] { return kept->test(); };
      throw;
    }
    // A rank that has only started its call would not join the report.
    if (comparison.has_started_call()) {
      throw Error(
          "mismatch: another rank started a non-blocking collective where this rank called ",
          c.call->what, " at ", c.call->site,
          ". All ranks must make the same calls in the same order.");
    }
    if (comparison.calls_differ()) report(*c.call);
    inner_->run(c);
  }

 private:
  // Gathers every rank's description of its call, and throws the mismatch error. Descriptions are
  // shortened in large groups to keep the total near 16 MiB.
  [[noreturn]] void report(const Call& call) const {
    const std::size_t bytes =
        std::clamp<std::size_t>((16 << 20) / group_.size, 512, kCallDescriptionBytes);
    std::vector<std::byte> all(bytes * group_.size);
    write_call_description(call, {&all[bytes * group_.rank], bytes});
    const auto count = static_cast<int>(bytes);
    mpi::Allgather(mpi::constants.in_place, count, mpi::constants.byte, all.data(), count,
                   mpi::constants.byte, group_.comm);
    std::vector<const std::byte*> accounts;
    for (std::size_t at = 0; at < all.size(); at += bytes) accounts.push_back(&all[at]);
    throw_mismatch(accounts, group_.ranks());
  }

  Group group_;
};

}  // namespace

TransportPtr checked(TransportPtr inner, Group group) {
  return std::make_unique<Checked>(std::move(inner), group);
}

WorkPtr start_checked(Transport& transport, const Collective& collective, Group group,
                      std::uint64_t history) {
  const std::uint64_t signature = collective.call->signature + history;
  group.traffic->count_collective(group, signature);
  return std::make_unique<CheckedWork>(transport, collective, signature, group.comm);
}

// A rank makes no more calls after its wait was stopped, and no rank finishes a comparison before
// all ranks have started it. A rank therefore lacks at most the last comparison.
void complete_comparison(Group group, mpi::Handle fresh) {
  std::int64_t most[] = {group.traffic->comparisons};
  mpi::maximise(fresh, most);
  while (group.traffic->test_comparison && !group.traffic->test_comparison())
    std::this_thread::yield();
  if (group.traffic->comparisons == most[0]) return;
  for (Comparison lacking(0, false, group.comm); !lacking.test();) std::this_thread::yield();
}

}  // namespace mpijax

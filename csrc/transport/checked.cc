// The wrapper that detects ranks making different calls, for transports that do not detect that
// themselves.
#include <algorithm>
#include <array>

#include "base/buffer.h"
#include "journal/mismatch.h"
#include "journal/wait.h"
#include "mpi/pending.h"
#include "transport/transports.h"
#include "transport/wrapper.h"

namespace mpijax {
namespace {

// A non-blocking check that all ranks have the same call signature. One maximum over the signature
// and its complement yields both the largest and the smallest signature.
class Comparison {
 public:
  Comparison(const Call& call, mpi::Handle comm) {
    const auto signature = static_cast<std::int64_t>(call.signature);
    *extremes_ = {signature, ~signature};
    mpi::Iallreduce(mpi::constants.in_place, extremes_->data(), 2, mpi::constants.int64,
                    mpi::constants.max, comm, pending_.add());
  }
  // MPI cannot cancel a collective and may still write to its buffer, so an unfinished comparison
  // leaks the buffer on purpose.
  ~Comparison() {
    if (!is_done_) static_cast<void>(extremes_.release());
  }

  bool test() { return is_done_ = pending_.test(); }
  bool calls_differ() const { return (*extremes_)[0] != ~(*extremes_)[1]; }

 private:
  using Extremes = std::array<std::int64_t, 2>;
  std::unique_ptr<Extremes> extremes_ = std::make_unique<Extremes>();
  mpi::Pending pending_;
  bool is_done_ = false;
};

// A started collective that finishes only after the comparison of the calls has succeeded.
class CheckedWork : public Work {
 public:
  CheckedWork(Transport& inner, const Collective& c, mpi::Handle comm)
      : call_(*c.call), comparison_(call_, comm), work_(inner.start(c)) {}

  // Tests the comparison first, because after a mismatch the collective may never finish.
  bool test() override {
    if (!comparison_.test()) return false;
    if (comparison_.calls_differ()) {
      throw Error("mismatch: the ranks started different calls. This rank started ", call_.what,
                  " at ", call_.site, ". All ranks must make the same calls in the same order.");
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
    // Poll here instead of blocking inside MPI, so that the watchdog can stop the call.
    Comparison comparison(*c.call, group_.comm);
    for (Wait wait(Wait::kForMessage); !comparison.test();) wait.pause();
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

WorkPtr start_checked(Transport& transport, const Collective& collective, Group group) {
  return std::make_unique<CheckedWork>(transport, collective, group.comm);
}

}  // namespace mpijax

#include <algorithm>

#include "base/buffer.h"
#include "journal/mismatch.h"
#include "mpi/pending.h"
#include "transport/transports.h"
#include "transport/wrapper.h"

namespace mpijax {
namespace {

// After a maximum over the ranks: the largest signature, and the complement of the smallest.
struct Signatures {
  explicit Signatures(const Call& call)
      : extremes{static_cast<std::int64_t>(call.signature),
                 ~static_cast<std::int64_t>(call.signature)} {}
  bool differ() const { return extremes[0] != ~extremes[1]; }

  std::int64_t extremes[2];
};

class CheckedWork : public Work {
 public:
  CheckedWork(Transport& inner, const Collective& c, mpi::Handle comm)
      : call_(*c.call), signatures_(call_) {
    comparison_.allreduce(signatures_.extremes, 2, mpi::constants.int64, mpi::constants.max, comm);
    work_ = inner.start(c);
  }

  // The comparison comes first, since after a mismatch the work may never finish.
  bool test() override {
    if (!comparison_.test()) return false;
    if (signatures_.differ()) {
      throw Error("mismatch: the ranks started different calls. This one started ", call_.what,
                  " at ", call_.site);
    }
    return work_->test();
  }

 private:
  const Call& call_;
  Signatures signatures_;
  mpi::Pending comparison_;
  WorkPtr work_;
};

class Checked : public Wrapper {
 public:
  Checked(TransportPtr inner, Group group) : Wrapper(std::move(inner)), group_(group) {}

  void run(const Collective& c) override {
    Signatures signatures(*c.call);
    mpi::maximise(group_.comm, signatures.extremes);
    if (signatures.differ()) report(*c.call);
    inner_->run(c);
  }

  WorkPtr start(const Collective& c) override {
    return std::make_unique<CheckedWork>(*inner_, c, group_.comm);
  }

 private:
  [[noreturn]] void report(const Call& call) const {
    const std::size_t bytes = std::clamp<std::size_t>((16 << 20) / group_.size, 512, kAccountBytes);
    std::vector<std::byte> all(bytes * group_.size);
    write_account(call, {&all[bytes * group_.rank], bytes});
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

}  // namespace mpijax

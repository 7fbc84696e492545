#include <algorithm>

#include "base/buffer.h"
#include "journal/mismatch.h"
#include "mpi/api.h"
#include "transport/transports.h"

namespace mpijax {
namespace {

class Checked : public Wrapper {
 public:
  Checked(TransportPtr inner, Group group) : Wrapper(std::move(inner)), group_(group) {}

  void run(const Collective& c) override {
    const auto signature = static_cast<std::int64_t>(c.call->signature);
    std::int64_t extremes[] = {signature, ~signature};
    mpi::maximise(group_.comm, extremes);
    if (extremes[0] != ~extremes[1]) report(*c.call);
    inner_->run(c);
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

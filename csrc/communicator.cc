#include "communicator.h"

#include <algorithm>

#include "error.h"
#include "settings.h"

namespace mpijax {
namespace {

TransportPtr choose_route(Group group, const std::vector<int>& nodes) {
  const bool one_node = nodes[0] >= 0 && std::ranges::count(nodes, nodes[0]) == group.size;
  if (settings.shm && one_node && group.size > 1) {
    if (TransportPtr shm = make_shm(group, group.ranks())) return shm;
  }
  TransportPtr route = accumulating(packed(make_mpi(group)), group.size);
  return settings.check ? checked(std::move(route), group) : std::move(route);
}

}  // namespace

Communicator::Communicator(std::int64_t id, mpi::Handle comm, Membership membership)
    : id(id),
      group{comm, membership.rank, static_cast<int>(membership.nodes.size())},
      membership(std::move(membership)),
      turns(this->membership.world_ranks) {}

Transport& Communicator::route() {
  if (!route_) route_ = choose_route(group, membership.nodes);
  return *route_;
}

void Communicator::meet(const Call& call) {
  guard(call, [&] { run({.kind = Kind::kBarrier, .call = &call}); });
}

void Communicator::refuse() const {
  throw Refusal(name_communicator(id),
                " cannot be used, since an earlier call on it failed and may "
                "have left the ranks out of step. That failure was: ",
                failure_);
}

std::string name_communicator(std::int64_t id) {
  return id == 0 ? "the world communicator" : text("communicator ", id);
}

}  // namespace mpijax

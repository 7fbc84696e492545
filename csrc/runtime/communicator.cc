#include "runtime/communicator.h"

#include <algorithm>

#include "base/error.h"
#include "base/settings.h"

namespace mpijax {
namespace {

TransportPtr choose_route(Group group, const std::vector<int>& nodes) {
  TransportPtr route;
  if (settings.shm && group.size > 1 && std::ranges::min(nodes) >= 0) {
    if (std::ranges::count(nodes, nodes[0]) == group.size) {
      if (TransportPtr shm = make_shm(group, group.ranks())) return shm;
    } else if (settings.two_level) {
      route = make_two_level(group, nodes);
    }
  }
  route = accumulating(route ? std::move(route) : make_packed_mpi(group), group.size);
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

Transport& Communicator::run(const Collective& c) {
  journal::await(journal::kAllRanks, turns.enter());
  try {
    // In a job with ranks of both kinds, those on the host cut a large message as the others do.
    if (c.device && (c.device->is_gpu() ||
                     (settings.gpu_transport == "staged" && gpu::needs_pieces(c, group.size)))) {
      if (!gpu_routes_) gpu_routes_ = std::make_unique<gpu::Routes>(group, route());
      return gpu_routes_->run(c);
    }
    route().run(c);
    return *route_;
  } catch (...) {
    turns.take_back();  // this rank's part is not done
    throw;
  }
}

// Always through MPI, since choosing another route would wait for the other ranks, and always
// compared, since a comparison that runs alongside adds no wait.
WorkPtr Communicator::start(const Collective& c) {
  if (!request_route_)
    request_route_ = checked(accumulating(make_packed_mpi(group), group.size), group);
  return request_route_->start(c);
}

void Communicator::check_gpu_routes() {
  if (gpu_routes_ && !has_failed())
    guard({"synchronize()", "its caller", 0}, [&] { gpu_routes_->check(); });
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

}  // namespace mpijax

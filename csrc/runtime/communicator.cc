#include "runtime/communicator.h"

#include <algorithm>
#include <set>

#include "base/error.h"
#include "base/settings.h"
#include "journal/wait.h"
#include "mpi/api.h"
#include "shm/steps.h"

namespace mpijax {
namespace {

// The route that is taken unless shared memory turns out to be short.
TransportKind preferred_route(const std::vector<int>& nodes) {
  const std::size_t num_nodes = std::set(nodes.begin(), nodes.end()).size();
  if (!settings.shm || num_nodes == nodes.size() || std::ranges::min(nodes) < 0)
    return TransportKind::kMpi;
  if (num_nodes == 1) return TransportKind::kShm;
  return settings.two_level ? TransportKind::kTwoLevel : TransportKind::kMpi;
}

TransportPtr choose_route(Group group, const std::vector<int>& nodes) {
  const TransportKind preferred = preferred_route(nodes);
  TransportPtr route;
  if (preferred == TransportKind::kShm) route = make_shm(group, group.ranks());
  if (preferred == TransportKind::kTwoLevel) route = make_two_level(group, nodes);
  const bool is_shm = route && preferred == TransportKind::kShm;
  route = route ? with_shortcuts(std::move(route), group, nodes) : make_packed_mpi(group);
  if (!is_shm || group.size > shm::Steps::kFlatSize)
    route = accumulating(std::move(route), group.size);
  if (is_shm) return route;  // whose steps compare the calls anyway
  return settings.check || settings.strict ? checked(std::move(route), group) : std::move(route);
}

}  // namespace

Communicator::Communicator(std::int64_t id, mpi::Handle comm, Membership membership)
    : id(id),
      group{comm, membership.rank, static_cast<int>(membership.nodes.size())},
      message_comm(comm),
      membership(std::move(membership)),
      desync(this->membership.identity, this->membership.world_ranks, group.rank) {}

Transport& Communicator::route() {
  if (!route_) {
    route_ = choose_route(group, membership.nodes);
    const TransportKind preferred = preferred_route(membership.nodes);
    if (preferred != TransportKind::kMpi) lacks_memory_ = route_->kind() == TransportKind::kMpi;
  }
  return *route_;
}

template <class Part>
decltype(auto) Communicator::take_part(Part part) {
  journal::await(journal::kAllRanks, desync.enter_collective());
  try {
    return part();
  } catch (...) {
    desync.take_back();
    throw;
  }
}

Halos::Traffic Communicator::exchange(const HaloCall& c) {
  if (!halos_) {
    // Making them waits inside MPI, where a rank that never comes could not be reported.
    const Call call{"the first exchange()", "its caller", 1};
    run({.kind = Kind::kBarrier, .call = &call});
    halos_ = std::make_unique<Halos>(group, membership.nodes);
  }
  note_unseen(c.call);
  return take_part([&] { return halos_->run(c); });
}

TransportKind Communicator::route_kind() const {
  return lacks_memory_ ? TransportKind::kMpi : preferred_route(membership.nodes);
}

// Separates waiting from moving, on any transport. The ranks need no common clock: the last to
// come is the one that has been away the longest since they last met.
void Communicator::hold_meeting(const Call& call, profile::Measurement& measurement) {
  using profile::Clock;
  Wait::is_timed = false;  // the meeting tells the waiting instead
  const Clock::time_point began = Clock::now();
  const Clock::duration away = began - meetings_.latest;
  // The lowest digit says whose it is, at the cost of a nanosecond for each rank.
  std::int64_t longest = away.count() / group.size * group.size + group.rank;
  auto* const bytes = reinterpret_cast<std::byte*>(&longest);
  const Leaf leaf{bytes, bytes, sizeof longest, find_kernel(Operator::kMax, Element::kInt64)};
  const Call meeting{call.what, call.site, call.signature + 1};
  route().run({.kind = Kind::kAllreduce, .call = &meeting, .leaves = {&leaf, 1}});
  const Clock::time_point ended = meetings_.latest = Clock::now();
  const auto waited = std::clamp(Clock::duration(longest) - away, {}, ended - began);
  measurement.meeting = {began, ended, waited, static_cast<int>(longest % group.size)};
}

Transport& Communicator::run(Collective c) {
  const Call call{c.call->what, c.call->site, c.call->signature + unseen_calls_};
  if (c.kind == Kind::kShift) note_unseen(*c.call);
  c.call = &call;
  journal::state.bytes.store(std::max(c.in_rows, c.out_rows) * c.row_bytes(),
                             std::memory_order_relaxed);
  return take_part([&]() -> Transport& {
    profile::Measurement* const measurement = profile::Measurement::current;
    if (measurement && !measurement->meeting && meetings_.are_held(membership.world_ranks))
      hold_meeting(call, *measurement);
    // In a job with ranks of both kinds, those on the host cut a large message as the others do.
    if (c.device && (c.device->is_gpu() || ((c.in_pieces || settings.gpu_transport == "staged") &&
                                            gpu::needs_pieces(c, group.size)))) {
      if (!gpu_routes_) gpu_routes_ = std::make_unique<gpu::Routes>(group, route());
      return gpu_routes_->run(c);
    }
    route().run(c);
    return *route_;
  });
}

// Choosing a route would wait for the other ranks, and so do the steps of shared memory. The calls
// are always compared, since a comparison that runs alongside adds no wait.
WorkPtr Communicator::start(const Collective& c) {
  if (route_ && route_->kind() == TransportKind::kTwoLevel) return start_checked(*route_, c, group);
  if (!request_route_) request_route_ = accumulating(make_packed_mpi(group), group.size);
  return start_checked(*request_route_, c, group);
}

void Communicator::create_from(const Communicator& parent) {
  const std::uint64_t turn = desync.enter_collective();
  journal::await(journal::kAllRanks, turn);
  // Waiting here rather than inside MPI lets the watchdog stop the call.
  Wait wait(Wait::kForMemory);
  for (int rank = 0; rank < group.size; ++rank) {
    if (!status_table::local_rank_of(membership.world_ranks[rank])) continue;
    while (desync.report_on(rank)->turn < turn) wait.pause();
  }
  const int tag = 1 + static_cast<int>(membership.layout % 32000);
  group.comm = mpi::create_subset(parent.group.comm, membership.world_ranks, tag);
}

void Communicator::forget_route() {
  if (gpu_routes_ && (desync.needs_recovery() || desync.is_recovering()))
    gpu_routes_->abort_on_close();
  gpu_routes_.reset();
  route_.reset();
  halos_.reset();
}

void Communicator::checked_barrier(const Call& call) {
  guard(call, [&] { run({.kind = Kind::kBarrier, .call = &call}); });
}

void Communicator::restart(mpi::Handle fresh) {
  forget_route();
  request_route_.reset();
  unseen_calls_ = 0;
  group.comm = fresh;
  std::int64_t turn[] = {static_cast<std::int64_t>(desync.sequence.add(0))};
  mpi::maximise(fresh, turn);
  desync.restart(turn[0]);
}

void Communicator::refuse() const {
  throw RecoverableError(
      name_communicator(id),
      " cannot be used, since an earlier call on it failed and may "
      "have left the ranks out of step. To go on, call mpijax.recover() on all ranks. "
      "That failure was: ",
      desync.failure());
}

}  // namespace mpijax

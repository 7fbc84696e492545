// Chooses a communicator's transports, and runs collectives on them.
#include "runtime/communicator.h"

#include <algorithm>
#include <set>

#include "base/error.h"
#include "base/hash.h"
#include "base/settings.h"
#include "journal/wait.h"
#include "mpi/api.h"
#include "shm/steps.h"

namespace mpijax {
namespace {

// Returns the transport to use, provided that enough shared memory is available.
TransportKind preferred_route(const std::vector<int>& nodes) {
  const std::size_t num_nodes = std::set(nodes.begin(), nodes.end()).size();
  if (!settings.shm || num_nodes == nodes.size() || std::ranges::min(nodes) < 0)
    return TransportKind::kMpi;
  if (num_nodes == 1) return TransportKind::kShm;
  return settings.two_level ? TransportKind::kTwoLevel : TransportKind::kMpi;
}

// Creates the route with its wrappers. This call is collective, and all ranks choose alike.
TransportPtr choose_route(Group group, const std::vector<int>& nodes) {
  const TransportKind preferred = preferred_route(nodes);
  TransportPtr route;
  if (preferred == TransportKind::kShm) route = make_shm(group, group.ranks());
  if (preferred == TransportKind::kTwoLevel) route = make_two_level(group, nodes);
  const bool is_shm = route && preferred == TransportKind::kShm;
  route = route ? with_fast_paths(std::move(route), group, nodes) : make_packed_mpi(group);
  if (!is_shm || group.size > shm::Steps::kFlatSize)
    route = accumulating(std::move(route), group.size);
  if (is_shm) return route;  // The shared-memory collectives always compare the calls.
  return settings.check || settings.strict ? checked(std::move(route), group) : std::move(route);
}

}  // namespace

Communicator::Communicator(std::int64_t id, mpi::Handle comm, Membership membership)
    : id(id),
      group{comm, membership.rank, static_cast<int>(membership.nodes.size()), &traffic_},
      message_comm(comm),
      membership(std::move(membership)),
      desync(this->membership.identity, this->membership.is_borrowed, this->membership.world_ranks,
             group.rank) {}

Transport& Communicator::route() {
  if (!route_) {
    route_ = choose_route(group, membership.nodes);
    const TransportKind preferred = preferred_route(membership.nodes);
    if (preferred != TransportKind::kMpi) lacks_memory_ = route_->kind() == TransportKind::kMpi;
  }
  return *route_;
}

template <class Body>
decltype(auto) Communicator::run_in_sequence(Body body) {
  journal::await(journal::kAllRanks, desync.enter_collective());
  try {
    return body();
  } catch (...) {
    desync.undo_enter();
    throw;
  }
}

Halos::Traffic Communicator::exchange(const HaloCall& c) {
  if (!halos_) {
    // Creating the Halos blocks inside MPI, where a rank that never arrives could not be reported.
    // Run a barrier first.
    const Call call{"the first exchange()", "its caller", 1};
    run({.kind = Kind::kBarrier, .call = &call});
    halos_ = std::make_unique<Halos>(group, membership.nodes);
  }
  add_to_peer_digest(c.call);
  return run_in_sequence([&] { return halos_->run(c); });
}

TransportKind Communicator::route_kind() const {
  return lacks_memory_ ? TransportKind::kMpi : preferred_route(membership.nodes);
}

// Synchronises the ranks before a profiled collective, so that the profile can separate waiting
// from moving data on any transport. The ranks need no common clock: the last rank to arrive is the
// rank with the longest time since the previous synchronisation.
void Communicator::measure_wait(const Call& call, profile::Measurement& measurement) {
  using profile::Clock;
  Wait::is_timed = false;  // The synchronisation measures the wait instead.
  const Clock::time_point began = Clock::now();
  const Clock::duration since_last_sync = began - profile_sync_.latest;
  // Round the time down to a multiple of the size and add the rank, so that one maximum yields both
  // the longest time and its rank. The error is at most one nanosecond per rank.
  std::int64_t longest = since_last_sync.count() / group.size * group.size + group.rank;
  auto* const bytes = reinterpret_cast<std::byte*>(&longest);
  const Leaf leaf{bytes, bytes, sizeof longest, find_kernel(Operator::kMax, Element::kInt64)};
  const Call sync_call{call.what, call.site, call.signature + 1};
  route().run({.kind = Kind::kAllreduce, .call = &sync_call, .leaves = {&leaf, 1}});
  const Clock::time_point ended = profile_sync_.latest = Clock::now();
  const auto waited = std::clamp(Clock::duration(longest) - since_last_sync, {}, ended - began);
  measurement.barrier = {began, ended, waited, static_cast<int>(longest % group.size)};
}

Transport& Communicator::run(Collective c) {
  const Call call{c.call->what, c.call->site, c.call->signature + peer_calls_digest_};
  if (c.kind == Kind::kShift) add_to_peer_digest(*c.call);
  c.call = &call;
  journal::state.bytes.store(std::max(c.in_rows, c.out_rows) * c.row_bytes(),
                             std::memory_order_relaxed);
  Transport& used = run_in_sequence([&]() -> Transport& {
    profile::Measurement* const measurement = profile::Measurement::current;
    if (measurement && !measurement->barrier && profile_sync_.are_enabled(membership.world_ranks))
      measure_wait(call, *measurement);
    // In a job with both CPU and GPU ranks, the CPU ranks must split a large collective into the
    // same pieces as the GPU ranks, so they use the staged transport too.
    if (c.device && (c.device->is_gpu() || ((c.in_pieces || settings.gpu_transport == "staged") &&
                                            gpu::needs_pieces(c, group.size)))) {
      if (!gpu_routes_) gpu_routes_ = std::make_unique<gpu::Routes>(group, route());
      return gpu_routes_->run(c);
    }
    route().run(c);
    return *route_;
  });
  // Agreeing blocks inside MPI, so it comes after the call has shown that all ranks are here.
  if (desync.is_provisional()) desync.agree_on_identity(group.comm);
  return used;
}

// This function must not wait for other ranks, so it neither chooses a route nor uses shared
// memory. It always compares the calls, because a concurrent comparison adds no wait.
WorkPtr Communicator::start(const Collective& c) {
  // MPI matches non-blocking collectives only with each other, so the comparison must also cover
  // the call's position among the blocking collectives.
  const std::uint64_t history = combine_hashes(peer_calls_digest_, desync.position());
  add_to_peer_digest(*c.call);
  const bool has_two_levels = route_ && route_->kind() == TransportKind::kTwoLevel;
  if (!has_two_levels && !request_route_)
    request_route_ = accumulating(make_packed_mpi(group), group.size);
  return start_checked(has_two_levels ? *route_ : *request_route_, c, group, history);
}

void Communicator::create_from(const Communicator& parent) {
  const std::uint64_t sequence_number = desync.enter_collective();
  journal::await(journal::kAllRanks, sequence_number);
  // Wait for the local ranks here instead of inside MPI, so that the watchdog can stop the call.
  Wait wait(Wait::kForMemory);
  for (int rank = 0; rank < group.size; ++rank) {
    if (!status_table::local_rank_of(membership.world_ranks[rank])) continue;
    while (desync.report_on(rank)->sequence_number < sequence_number) wait.pause();
  }
  const int tag = 1 + static_cast<int>(membership.layout % 32000);
  group.comm = mpi::create_subset(parent.group.comm, membership.world_ranks, tag);
}

std::uint64_t Communicator::route_balance() const {
  std::uint64_t balance = 0;
  for (const auto& [_, traffic] : traffic_.children)
    balance += traffic->collective_balance + traffic->message_balance;
  return balance % mpi::Traffic::kModulus;
}

void Communicator::forget_route(bool may_hold_strays) {
  for (const auto& [_, traffic] : traffic_.children) traffic->must_leak |= may_hold_strays;
  traffic_.children.clear();
  // After a failure, other ranks may never join an orderly shutdown of the GPU transports.
  if (gpu_routes_ && (desync.needs_recovery() || desync.is_recovering()))
    gpu_routes_->abort_on_close();
  gpu_routes_.reset();
  route_.reset();
  halos_.reset();
}

void Communicator::checked_barrier(const Call& call) {
  guard(call, [&] { run({.kind = Kind::kBarrier, .call = &call}); });
}

bool Communicator::restart(mpi::Handle fresh) {
  mpi::discard_messages({message_comm, group.rank, group.size});
  const bool has_strays = mpi::find_strays(group, fresh);
  if (!has_strays) complete_comparison(group, fresh);
  forget_route(false);
  request_route_.reset();
  traffic_.reset();
  peer_calls_digest_ = 0;
  if (has_strays || group.comm == message_comm) group.comm = fresh;
  if (desync.is_provisional()) desync.agree_on_identity(fresh);
  std::int64_t sequence_number[] = {static_cast<std::int64_t>(desync.sequence.add(0))};
  mpi::maximise(fresh, sequence_number);
  desync.restart(sequence_number[0]);
  return has_strays;
}

void Communicator::throw_unusable() const {
  throw RecoverableError(
      name_communicator(id),
      " cannot be used, since an earlier call on it failed and may "
      "have left the ranks out of step. To continue, call mpijax.recover() on all ranks. "
      "That failure was: ",
      desync.failure());
}

}  // namespace mpijax

// Factories for the host transports, and for the wrappers that each add one feature to another
// transport.
#pragma once

#include <vector>

#include "base/group.h"
#include "transport/transport.h"

namespace mpijax {

// Returns a transport that makes one MPI call per leaf. It can `start` an allreduce, a reduce and a
// bcast. Kernels that have a `partial` need the `accumulating` wrapper.
TransportPtr make_mpi(Group group, Memory memory = Memory::kHost);

// Wraps `inner` to pack small leaves into one buffer, so that a pytree needs few messages.
TransportPtr packed(TransportPtr inner, int size);

inline TransportPtr make_packed_mpi(Group group) { return packed(make_mpi(group), group.size); }

// Returns the shared-memory transport for ranks on one node, or null on all ranks if any rank
// cannot get the memory. This call is collective. Error messages refer to rank i of the group as
// `labels[i]`. With more than shm::Steps::kFlatSize ranks the transport reduces in several folds,
// and so needs the `accumulating` wrapper.
TransportPtr make_shm(Group group, std::vector<int> labels);

// Returns a transport that uses shared memory within each node and MPI between nodes, or null on
// all ranks if any rank cannot get the memory. This call is collective. The transport can `start`
// an allreduce. Kernels that have a `partial` need the `accumulating` wrapper.
TransportPtr make_two_level(Group group, const std::vector<int>& nodes);

// Wraps `inner` to reduce with each kernel's `partial`. Without that, means and half-precision
// reductions are wrong on a transport that reduces in several folds.
TransportPtr accumulating(TransportPtr inner, int size);

// Wraps `inner` to check first that all ranks make the same call. The check costs one MPI allreduce
// per blocking call.
TransportPtr checked(TransportPtr inner, Group group);

// Completes a check of the `checked` wrapper that only some ranks have entered, so that the group's
// MPI communicator can be used again. The ranks must have made the same calls apart from that
// check. Collective over `fresh`, an unused communicator of the same ranks.
void complete_comparison(Group group, mpi::Handle fresh);

// Starts a collective on `transport`, and checks concurrently that all ranks make the same call and
// pass the same `history`, which stands for their earlier calls.
WorkPtr start_checked(Transport& transport, const Collective& collective, Group group,
                      std::uint64_t history);

// Wraps `inner` with two fast paths: a shift waits only for its two peers, and large blocks within
// a node go through MPI, which copies them only once. `nodes` must outlive the result.
TransportPtr with_fast_paths(TransportPtr inner, Group group, const std::vector<int>& nodes);

}  // namespace mpijax

// The host transports, and the wrappers that add one property each to another transport.
#pragma once

#include <vector>

#include "base/group.h"
#include "transport/transport.h"

namespace mpijax {

// One MPI call per leaf. It cannot take kernels that have a `partial`. It can `start` an allreduce,
// a reduce and a bcast.
TransportPtr make_mpi(Group group, Memory memory = Memory::kHost);

// Joins small leaves, so that a pytree costs few messages.
TransportPtr packed(TransportPtr inner, int size);

inline TransportPtr make_packed_mpi(Group group) { return packed(make_mpi(group), group.size); }

// Collective. Null on all ranks if one of them cannot get the memory. Messages call rank i of the
// group `labels[i]`. With more than shm::Steps::kFlatSize ranks it reduces in several folds.
TransportPtr make_shm(Group group, std::vector<int> labels);

// Collective. Null on all ranks if one of them cannot get the memory. Like MPI,
// it cannot take kernels that have a `partial`. It can `start` an allreduce.
TransportPtr make_two_level(Group group, const std::vector<int>& nodes);

// Replaces kernels by their `partial`, for transports that reduce in several folds.
TransportPtr accumulating(TransportPtr inner, int size);

// Compares the ranks' calls first, at the cost of a round through MPI.
TransportPtr checked(TransportPtr inner, Group group);

// Starts a collective and, alongside, the same comparison.
WorkPtr start_checked(Transport& transport, const Collective& collective, Group group);

// A shift waits for its two partners only, and large blocks within a node are copied once, by MPI.
// `nodes` must outlive it.
TransportPtr with_shortcuts(TransportPtr inner, Group group, const std::vector<int>& nodes);

}  // namespace mpijax

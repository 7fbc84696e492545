// Blocking exchanges of messages between pairs of ranks, for shifts, halos and XLA's permutations.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "base/group.h"
#include "mpi/traffic.h"
#include "shm/mailboxes.h"
#include "shm/segment.h"
#include "transport/transport.h"

namespace mpijax {

// From this size on, MPI moves a block within a node faster than our shared memory does, because
// MPI copies the block only once, through the kernel.
inline constexpr std::size_t kSingleCopyBytes = 4 << 20;

// An Exchange runs sends and receives that involve only their two ends. Messages go through shared
// memory within a node, and through MPI otherwise.
//
// Both ends must make their exchanges in the same order. The caller owns the buffers, which are
// needed only until `run` returns.
class Exchange {
 public:
  // Construction is collective over `group`. `nodes` holds the node of each rank.
  Exchange(Group group, const std::vector<int>& nodes);

  // Runs all sends and receives concurrently, so that their order in the lists cannot cause a
  // deadlock. A peer is a rank of the group, and appears at most once in each list. Returns kMpi if
  // any message went through MPI, and kShm otherwise.
  TransportKind run(std::span<shm::Message> sends, std::span<shm::Message> receives);

 private:
  mpi::OwnedComm comm_;           // Private, so the program's messages cannot match ours.
  std::vector<int> local_ranks_;  // Indexed by group rank; kNoRank for other nodes.
  std::vector<int> group_ranks_;  // Indexed by local rank.
  std::unique_ptr<shm::Segment> segment_;
  std::optional<shm::Mailboxes> mailboxes_;
};

}  // namespace mpijax

#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "base/group.h"
#include "mpi/api.h"
#include "shm/mailboxes.h"
#include "shm/segment.h"
#include "transport/transport.h"

namespace mpijax {

// From this size on, MPI moves a block within a node faster: it copies once, through the kernel.
inline constexpr std::size_t kSingleCopyBytes = 4 << 20;

// Sends and receives that only their two ends take part in: through shared memory within a node,
// and as MPI messages otherwise. Both ends must make them in the same order.
class Exchange {
 public:
  // Collective.
  Exchange(Group group, const std::vector<int>& nodes);

  // All at once, so it cannot deadlock. A peer is a rank of the group, and is in each list at most
  // once. Gives the name of the transport.
  TransportKind run(std::span<shm::Message> sends, std::span<shm::Message> receives);

 private:
  mpi::OwnedComm comm_;           // on which no message of the program's can be
  std::vector<int> local_ranks_;  // by rank; kNobody on other nodes
  std::vector<int> neighbours_;   // by local rank
  std::unique_ptr<shm::Segment> segment_;
  std::optional<shm::Mailboxes> mailboxes_;
};

}  // namespace mpijax

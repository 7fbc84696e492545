// A collective that is made of others, which may run at once or be started.
#pragma once

#include <array>
#include <deque>
#include <memory>
#include <vector>

#include "transport/transport.h"

namespace mpijax {

struct Stage {
  Transport* transport;  // null if this rank sits the stage out
  Collective collective;
};

// It cannot move, since its stages may point to `results`.
struct Stages {
  Stages() = default;
  Stages(const Stages&) = delete;

  void run() const {
    for (const auto& [transport, collective] : list) {
      if (transport) transport->run(collective);
    }
  }

  std::vector<Leaf> results;
  std::array<Stage, 3> list;
};

// Started collectives, one after another. MPI pairs them by their order on each communicator, which
// would differ between ranks if a stage began whenever its own predecessor was done.
class StageQueue : public std::enable_shared_from_this<StageQueue> {
 public:
  // The stages' transports must live as long as the queue.
  WorkPtr start(std::unique_ptr<const Stages> stages);

 private:
  class Ticket;

  // Moves the oldest ones along, and gives how many have finished so far.
  std::uint64_t advance();

  std::deque<std::unique_ptr<const Stages>> waiting_;
  std::size_t next_stage_ = 0;
  WorkPtr stage_;
  std::uint64_t finished_ = 0;
  std::exception_ptr failure_;
};

}  // namespace mpijax

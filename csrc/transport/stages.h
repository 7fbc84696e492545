// Collectives that consist of a sequence of other collectives. The same sequence can run blocking
// or be started without waiting.
#pragma once

#include <array>
#include <deque>
#include <memory>
#include <vector>

#include "transport/transport.h"

namespace mpijax {

struct Stage {
  Transport* transport;  // Null if this rank has no part in the stage.
  Collective collective;
};

// The stages of one collective. This type cannot be copied or moved, because the stages may point
// into `results`.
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

// A StageQueue runs started collectives strictly one after another, and owns their stages.
//
// MPI matches collectives by their order on each communicator. If each stage began as soon as the
// previous stage of its own collective finished, that order could differ between ranks.
class StageQueue : public std::enable_shared_from_this<StageQueue> {
 public:
  // Appends a collective to the queue. The returned Work keeps the queue alive, and the stages'
  // transports must live as long as the queue.
  WorkPtr start(std::unique_ptr<const Stages> stages);

 private:
  class Ticket;

  // Makes progress on the oldest collectives, and returns how many have finished in total. After a
  // failure, every call rethrows that failure.
  std::uint64_t advance();

  std::deque<std::unique_ptr<const Stages>> waiting_;
  std::size_t next_stage_ = 0;
  WorkPtr stage_;
  std::uint64_t finished_ = 0;
  std::exception_ptr failure_;
};

}  // namespace mpijax

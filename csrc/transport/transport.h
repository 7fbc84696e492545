// The interface that every transport implements.
#pragma once

#include <memory>
#include <string>

#include "base/collective.h"
#include "base/error.h"
#include "reduce/kernel.h"

namespace mpijax {

// Identifies a transport. Code chooses behaviour by the kind, and the name is only for display.
enum class TransportKind { kMpi, kShm, kTwoLevel, kPeerShifts, kStaged, kAwareMpi, kNccl };

// Returns the name that logs, error messages and Python show for a transport.
constexpr const char* transport_name(TransportKind kind) {
  // clang-format off
  switch (kind) {
    case TransportKind::kMpi: return "mpi";
    case TransportKind::kShm: return "shm";
    case TransportKind::kTwoLevel: return "two-level";
    case TransportKind::kPeerShifts: return "peer-to-peer";
    case TransportKind::kStaged: return "staged";
    case TransportKind::kAwareMpi: return "CUDA-aware mpi";
    case TransportKind::kNccl: return "nccl";
  }
  // clang-format on
  return "unknown";
}

// A handle to a collective that was started without waiting.
class Work {
 public:
  virtual ~Work() = default;
  // Makes progress without blocking, and returns whether the results are in place.
  virtual bool test() = 0;
};

using WorkPtr = std::unique_ptr<Work>;

// A Transport runs the collectives of one group of ranks.
//
// All ranks of the group must make the same calls in the same order, and a transport is not
// thread-safe. The caller owns the buffers that a Collective points to.
class Transport {
 public:
  virtual ~Transport() = default;
  // Runs the collective. On the host, the results are in place when this returns. A GPU transport
  // may only queue the work on the stream.
  virtual void run(const Collective& collective) = 0;
  // Starts the collective and returns without waiting. The caller must keep the collective, and
  // everything it points to, alive as long as the returned Work.
  virtual WorkPtr start(const Collective&) {
    throw RecoverableError(
        "the ", name(), " transport has no non-blocking form of this call; use the blocking call");
  }
  virtual TransportKind kind() const = 0;
  virtual std::string name() const { return transport_name(kind()); }
};

using TransportPtr = std::unique_ptr<Transport>;

}  // namespace mpijax

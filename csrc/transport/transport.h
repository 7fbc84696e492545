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

// A collective that has been started.
class Work {
 public:
  virtual ~Work() = default;
  // Moves it along, and says whether the results are in place.
  virtual bool test() = 0;
};

using WorkPtr = std::unique_ptr<Work>;

class Transport {
 public:
  virtual ~Transport() = default;
  virtual void run(const Collective& collective) = 0;
  // Like `run`, without waiting. The collective and all that it points to must outlive the work.
  virtual WorkPtr start(const Collective&) {
    throw RecoverableError("the ", name(),
                           " transport cannot start this call without waiting for it");
  }
  virtual TransportKind kind() const = 0;
  virtual std::string name() const { return transport_name(kind()); }
};

using TransportPtr = std::unique_ptr<Transport>;

}  // namespace mpijax

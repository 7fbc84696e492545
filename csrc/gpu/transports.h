// The transports for arrays on a GPU. Each finds the stream in its collective's `device`.
#pragma once

#include <optional>

#include "gpu/cuda_device.h"
#include "journal/journal.h"
#include "transport/transports.h"

namespace mpijax::gpu {

class DeviceTransport : public Transport {
 public:
  // Whether it gives this collective our semantics. All ranks get the same answer.
  virtual bool supports(const Collective&) const { return true; }
  // The other ranks may not take part in its end.
  virtual void abort_on_close() {}
};

using DeviceTransportPtr = std::unique_ptr<DeviceTransport>;

// Through pinned buffers of bounded size and `host`, which must outlive it.
DeviceTransportPtr make_staged(Transport& host, int rank, int size);

// Returns the display name for staging over a host transport, such as "staged over shm".
inline std::string staged_name(TransportKind host) {
  return text(transport_name(TransportKind::kStaged), " over ", transport_name(host));
}

// Whether staging cuts the collective into pieces, which ranks on the host must then cut alike.
bool needs_pieces(const Collective& c, int size);

// Device pointers go straight to MPI.
DeviceTransportPtr make_aware_mpi(Group group);

// Collective. Null on all ranks if one of them fails to join.
DeviceTransportPtr make_nccl(Group group);
bool has_nccl();

// A call that the stream has come to, and has not finished.
struct RunningCall {
  std::uint64_t serial;
  journal::Entry entry;
  std::uint64_t turn;
};

// For the watchdog: aborts the communicators whose work has failed, and gives the oldest such call.
std::optional<RunningCall> poll_nccl();
// Work whose partner never comes ends in no other way. Does nothing if the call has ended.
void abort_nccl(std::uint64_t serial, const std::string& reason);
// Why a communicator was aborted, once.
std::optional<std::string> take_nccl_failure();
// At exit. Destroying a communicator may wait for ranks that do not yet know that this one has
// left.
void keep_nccl();

}  // namespace mpijax::gpu

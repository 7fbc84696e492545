// The transports for arrays on a GPU. Each takes the CUDA stream from its collective's `device`.
#pragma once

#include <optional>
#include <vector>

#include "gpu/cuda_device.h"
#include "journal/journal.h"
#include "transport/transports.h"

namespace mpijax::gpu {

// A transport for GPU arrays, which may support only some collectives.
class DeviceTransport : public Transport {
 public:
  // Returns whether the transport can run this collective with mpijax's semantics. All ranks get
  // the same answer.
  virtual bool supports(const Collective&) const { return true; }
  // Makes the destructor abort instead of waiting for other ranks, which may have failed.
  virtual void abort_on_close() {}
};

using DeviceTransportPtr = std::unique_ptr<DeviceTransport>;

// Returns a transport that copies through pinned buffers of bounded size, and communicates on
// `host`. `host` must outlive the result.
DeviceTransportPtr make_staged(Transport& host, int rank, int size);

// Returns the display name for staging over a host transport, such as "staged over shm".
inline std::string staged_name(TransportKind host) {
  return text(transport_name(TransportKind::kStaged), " over ", transport_name(host));
}

// Returns whether staging splits the collective into pieces. If so, ranks on the CPU must split it
// in the same way.
bool needs_pieces(const Collective& c, int size);

// Returns a transport that passes GPU pointers directly to MPI.
DeviceTransportPtr make_aware_mpi(Group group);

// Returns the NCCL transport, or null on all ranks if any rank fails to join. This call is
// collective, and NCCL must have been loaded.
DeviceTransportPtr make_nccl(Group group);

// An NCCL call that the stream has begun and not finished.
struct RunningCall {
  std::uint64_t serial;
  journal::Entry entry;
  std::uint64_t sequence_number;
};

// Returns the oldest running call. If NCCL reports an error, aborts all NCCL communicators instead.
// The watchdog calls this on every tick.
std::optional<RunningCall> poll_nccl();
// Aborts all NCCL communicators of this rank, unless the call with this serial has finished.
// Aborting is the only way to end a call whose peer never arrives. This function does not wait for
// NCCL.
void abort_nccl(std::uint64_t serial, const std::string& reason);
// Returns and clears the reason for the latest abort.
std::optional<std::string> take_nccl_failure();

// A communicator whose NCCL transport has been aborted.
struct AbortedCommunicator {
  std::int64_t id;
  std::size_t lost_calls;  // The number of calls that were queued and had not finished.
  std::string failure;
};

// Returns the communicators that have been aborted since the previous call of this function.
std::vector<AbortedCommunicator> take_aborted_communicators();

// Keeps the NCCL communicators from being destroyed at exit. Destroying a communicator may wait for
// ranks that do not yet know that this rank has exited.
void keep_nccl();

}  // namespace mpijax::gpu

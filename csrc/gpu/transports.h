// The transports for arrays on a GPU. Each takes the CUDA stream from its collective's `device`.
#pragma once

#include <optional>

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
// collective.
DeviceTransportPtr make_nccl(Group group);
// Loads NCCL on the first call, and returns whether it is usable.
bool has_nccl();

// An NCCL call that the stream has begun and not finished.
struct RunningCall {
  std::uint64_t serial;
  journal::Entry entry;
  std::uint64_t sequence_number;
};

// Aborts the NCCL communicators that report an error, and returns the oldest running call. The
// watchdog calls this on every tick.
std::optional<RunningCall> poll_nccl();
// Aborts the communicator of the call with this serial, unless the call has finished. Aborting is
// the only way to end a call whose peer never arrives.
void abort_nccl(std::uint64_t serial, const std::string& reason);
// Returns and clears the reason for the latest abort.
std::optional<std::string> take_nccl_failure();
// Keeps the NCCL communicators from being destroyed at exit. Destroying a communicator may wait for
// ranks that do not yet know that this rank has exited.
void keep_nccl();

}  // namespace mpijax::gpu

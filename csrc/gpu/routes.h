// Chooses the transport for each collective on GPU arrays.
#pragma once

#include "gpu/transports.h"

namespace mpijax::gpu {

// Returns whether this rank may pass GPU pointers to MPI. The user must opt in, because an MPI
// library may report CUDA support that is disabled, or that cannot handle XLA's allocations.
bool messages_go_direct();

// Routes owns a communicator's transports for GPU arrays. Each collective runs on the first
// transport that supports it: NCCL, then CUDA-aware MPI, then staging through the host.
//
// The ranks negotiate the available transports in the first collective that could use a direct
// transport, so all ranks choose alike. `host` must outlive this object.
class Routes {
 public:
  Routes(Group group, Transport& host);

  // Runs the collective, and returns the transport that ran it.
  Transport& run(const Collective& c);
  // Calls DeviceTransport::abort_on_close on the direct transports.
  void abort_on_close();

 private:
  // Creates the direct transports that all ranks can use. This call is collective.
  void negotiate(const Device& device);

  Group group_;
  Transport& host_;
  bool host_compares_calls_;
  DeviceTransportPtr staged_;
  std::vector<DeviceTransportPtr> direct_;
  bool is_negotiated_ = false;
};

}  // namespace mpijax::gpu

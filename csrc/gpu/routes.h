#pragma once

#include "gpu/transports.h"

namespace mpijax::gpu {

// Whether this rank may hand device pointers to MPI. That must be asked for: an MPI may report CUDA
// support that is off, or that cannot take the memory that XLA allocates.
bool messages_go_direct();

// A communicator's transports for arrays on a GPU, from the most preferred to the staged one.
class Routes {
 public:
  Routes(Group group, Transport& host);

  // Runs the collective, and gives the transport that did.
  Transport& run(const Collective& c);
  void abort_on_close();

 private:
  void agree(const Device& device);

  Group group_;
  Transport& host_;
  bool host_compares_calls_;
  DeviceTransportPtr staged_;
  std::vector<DeviceTransportPtr> direct_;
  bool agreed_ = false;
};

}  // namespace mpijax::gpu

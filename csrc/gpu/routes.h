#pragma once

#include "gpu/transports.h"

namespace mpijax::gpu {

// Whether this rank's point-to-point calls may hand device pointers to MPI.
bool messages_go_direct();

// A communicator's transports for arrays on a GPU, from the most preferred to the staged one.
class Routes {
 public:
  Routes(Group group, Transport& host);

  // Runs the collective, and gives the transport that did.
  Transport& run(const Collective& c);
  void check();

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

#include <algorithm>

#include "gpu/transports.h"
#include "mpi/reduction.h"

namespace mpijax::gpu {
namespace {

class AwareMpi : public DeviceTransport {
 public:
  explicit AwareMpi(Group group) : mpi_(make_mpi(group, Memory::kGpu)) {}

  TransportKind kind() const override { return TransportKind::kAwareMpi; }

  // Our own kernels cannot read a GPU's memory.
  bool supports(const Collective& c) const override {
    return std::ranges::all_of(
        c.leaves, [](const Leaf& l) { return !l.kernel || mpi::is_builtin(*l.kernel); });
  }

  void run(const Collective& c) override {
    c.device->wait();  // MPI knows nothing of streams
    mpi_->run(c);
  }

 private:
  TransportPtr mpi_;
};

}  // namespace

DeviceTransportPtr make_aware_mpi(Group group) { return std::make_unique<AwareMpi>(group); }

}  // namespace mpijax::gpu

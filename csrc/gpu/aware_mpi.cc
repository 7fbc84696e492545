// The transport that passes GPU pointers directly to a CUDA-aware MPI.
#include <algorithm>

#include "gpu/transports.h"
#include "mpi/reduction.h"

namespace mpijax::gpu {
namespace {

class AwareMpi : public DeviceTransport {
 public:
  explicit AwareMpi(Group group) : mpi_(make_mpi(group, Memory::kGpu)) {}

  TransportKind kind() const override { return TransportKind::kAwareMpi; }

  // Supports only MPI's built-in operators, because our reduction kernels cannot read GPU memory.
  bool supports(const Collective& c) const override {
    return std::ranges::all_of(
        c.leaves, [](const Leaf& l) { return !l.kernel || mpi::is_builtin(*l.kernel); });
  }

  void run(const Collective& c) override {
    c.device->wait();  // MPI is not ordered with the stream, so the operands must be ready.
    mpi_->run(c);
  }

 private:
  TransportPtr mpi_;
};

}  // namespace

DeviceTransportPtr make_aware_mpi(Group group) { return std::make_unique<AwareMpi>(group); }

}  // namespace mpijax::gpu

// The Python bindings for GPUs.
#include "bindings/bindings.h"
#include "gpu/cuda_device.h"
#include "gpu/transports.h"
#include "handlers/checks.h"
#include "mpi/api.h"

namespace mpijax::bindings {

void add_gpu(nb::module_& m) {
  m.def("has_cuda_driver", &gpu::has_driver);
  m.def("gpu_count", &gpu::device_count);
  m.def("has_nccl", &gpu::has_nccl);
  m.def("mpi_may_be_cuda_aware", &mpi::may_be_cuda_aware);
  m.def("keep_nccl", &gpu::keep_nccl, without_gil);
  m.def("take_gpu_failure", [] {
    // Both errors are cleared. A failure of NCCL takes precedence over a failed check.
    const auto failed_check = checks::take_deferred_error(), failure = gpu::take_nccl_failure();
    return failure ? failure : failed_check;
  });
}

}  // namespace mpijax::bindings

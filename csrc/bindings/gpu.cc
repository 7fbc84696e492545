// The Python bindings for GPUs.
#include "bindings/bindings.h"
#include "gpu/cuda_device.h"
#include "gpu/nccl_api.h"
#include "gpu/transports.h"
#include "handlers/checks.h"
#include "mpi/api.h"
#include "runtime/registry.h"

namespace mpijax::bindings {
namespace {

// Marks the communicators whose NCCL transport has been aborted as failed, so that recover()
// restarts them. This rank will not do its part of their lost calls, so those calls are taken back,
// which makes the peers that wait in them raise. No call may be in progress.
void fail_aborted_communicators() {
  for (const auto& [id, lost_calls, failure] : gpu::take_aborted_communicators()) {
    const auto comm = registry::try_find(id);
    if (!comm) continue;
    for (std::size_t i = 0; i < lost_calls; ++i) comm->desync.undo_enter();
    comm->desync.fail(failure);
  }
}

}  // namespace

void add_gpu(nb::module_& m) {
  m.def("has_cuda_driver", &gpu::has_driver);
  m.def("gpu_count", &gpu::device_count);
  m.def("nccl_is_installed", &gpu::nccl::is_installed);
  m.def("load_nccl", &gpu::nccl::load);
  m.def("nccl_path", &gpu::nccl::path);
  m.def("nccl_version", &gpu::nccl::version);
  m.def("mpi_may_be_cuda_aware", &mpi::may_be_cuda_aware);
  m.def("keep_nccl", &gpu::keep_nccl, without_gil);
  m.def("take_gpu_failure", [] {
    fail_aborted_communicators();
    // Both errors are cleared. A failure of NCCL takes precedence over a failed check.
    const auto failed_check = checks::take_deferred_error(), failure = gpu::take_nccl_failure();
    return failure ? failure : failed_check;
  });
}

}  // namespace mpijax::bindings

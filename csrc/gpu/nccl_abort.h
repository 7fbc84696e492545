// Aborts NCCL communicators on background threads.
//
// ncclCommAbort tells the communicator's kernels to stop, and then frees its resources, which may
// block for ever. Freeing waits for all kernels on the device, including a stuck kernel of another
// communicator, and it may wait until the local peers have closed the communicator too. No thread
// that has other work may therefore call ncclCommAbort.
#pragma once

#include <functional>
#include <vector>

#include "gpu/nccl_api.h"

namespace mpijax::gpu::nccl {

// Starts to abort `comms`, and returns at once. The kernels of all of them are told to stop without
// waiting for any abort to finish. No thread may use the communicators afterwards.
void abort_in_background(std::vector<ncclComm*> comms);

// Calls `pause` until all aborts have finished, but for at most two seconds, because an abort may
// be waiting for a peer that knows of no failure.
void wait_for_aborts(const std::function<void()>& pause);

}  // namespace mpijax::gpu::nccl

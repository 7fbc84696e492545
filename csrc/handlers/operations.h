// Declares the handler of each operation. targets.cc makes a CPU and a CUDA FFI target for every
// name in MPIJAX_OPERATIONS.
#pragma once

#include "handlers/frame.h"

// clang-format off
#define MPIJAX_OPERATIONS(F)                                                          \
  F(barrier) F(allreduce) F(reduce) F(scan) F(bcast) F(reduce_scatter)                \
  F(allgather) F(gather) F(scatter) F(alltoall) F(alltoallv) F(shift)                 \
  F(sendrecv) F(isend) F(irecv) F(iallreduce) F(wait) F(test)                       \
  F(assert_replicated) F(exchange) F(exact_sum) F(verify) F(lstsq)
// clang-format on

namespace mpijax::operations {

#define MPIJAX_DECLARE(name) void name(const Frame& frame);
MPIJAX_OPERATIONS(MPIJAX_DECLARE)
#undef MPIJAX_DECLARE

}  // namespace mpijax::operations
